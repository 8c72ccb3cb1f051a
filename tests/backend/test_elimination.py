"""The sparse factorisation's tables, followed in NumPy; and stiff systems of several shapes against SciPy."""

import numpy as np
import pytest
from scipy.linalg import expm

import pynlmeode as pn
from pynlmeode.backend.elimination import elimination


def pairs(table, i):
    span = slice(table.start[i], table.start[i + 1])
    return zip(table.left[span], table.right[span], strict=True)


@pytest.mark.parametrize("seed", range(6))
def test_the_tables_solve_a_random_sparse_system(seed):
    rng = np.random.default_rng(seed)
    n = 12
    matrix = rng.normal(size=(n, n)) * (rng.random((n, n)) < 0.1 * (1 + seed)) + 10 * np.eye(n)
    tables = elimination(n, map(tuple, np.argwhere(matrix).tolist()))
    factors = matrix.ravel()[tables.source]
    for entry, divisor in enumerate(tables.divisor):
        factors[entry] -= sum(factors[a] * factors[b] for a, b in pairs(tables.updates, entry))
        if divisor >= 0:
            factors[entry] = 1 / factors[entry] if divisor == entry else factors[entry] * factors[divisor]
    right_side = rng.normal(size=n)
    x = right_side.copy()
    for i in tables.order:
        x[i] -= sum(factors[entry] * x[j] for entry, j in pairs(tables.lower, i))
    for i in tables.order[::-1]:
        x[i] = (x[i] - sum(factors[entry] * x[j] for entry, j in pairs(tables.upper, i))) * factors[tables.pivot[i]]
    assert matrix @ x == pytest.approx(right_side)


def test_a_hub_with_many_spokes_fills_nothing_in():
    spokes = range(1, 50)
    assert len(elimination(50, [*((0, k) for k in spokes), *((k, 0) for k in spokes)]).source) == 50 + 2 * 49


def test_a_stiff_ring_with_shortcuts_follows_its_matrix_exponential():
    rng = np.random.default_rng(1)
    n = 9
    flows = {(i, (i + 1) % n) for i in range(n)} | {(0, 4), (6, 2), (7, 3)}
    rates = np.zeros((n, n))
    for source, target in sorted(flows):
        rate = round(10 ** rng.uniform(-1, 4), 3)
        rates[target, source] += rate
        rates[source, source] -= rate
    lines = [f"d/dt(x{i}) = k * ({' + '.join(f'({r}) * x{j}' for j, r in enumerate(rates[i]) if r)})" for i in range(n)]
    model = pn.Model("DV ~ x5", "\n".join(lines), start={"k": 1, "sigma": 1})
    times = [0.01, 1, 30]
    found = pn.predict(model, pn.regimen(1, times), solver="implicit")
    assert np.asarray(found)[-3:] == pytest.approx([expm(rates * t)[5, 0] for t in times], rel=1e-6)
