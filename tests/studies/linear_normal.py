"""Linear normal PK and PD models with known variances, in which every approach's distribution has a closed form.

    PK:  y = a_i + c x + error              a_i ~ N(a, sd(a)^2)
    PD:  z = b_i + (g + a_i - c) x + 2 a_i + error      b_i ~ N(b, sd(b)^2)

The priors on a, c, b and g are flat. Each block of equations below is a standard normal residual, as a row of
coefficients on the unknowns followed by its constant, so a posterior is a least-squares solution.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

import pynlmeode as pn

X = np.array([0.0, 1.0, 3.0])
NAMES = ["a", "c", "b", "g"]
APPROACHES = [("SIM", None), ("PPP", None), ("PPP&D", None), ("IPP", None), ("SMI", 0.05), ("SMI", 0.5)]
NO_VARIATION = 1e-6  # the SD that stands for no random effect


@dataclass(frozen=True)
class Case:
    subjects: int
    pk_sigma: float
    pd_sigma: float
    sd_a: float | None
    sd_b: float | None
    replicate: int = 0  # each has other data

    @property
    def approaches(self):
        return [(name, influence) for name, influence in APPROACHES if self.sd_a or not name.startswith("PPP")]

    @property
    def models(self):
        def model(formula, fixed, name, sd, sigma):
            hold = {"sigma": sigma} | ({f"sd({name})": sd} if sd else {})
            return pn.Model(formula, fixed=fixed, random=f"{name} ~ 1" if sd else None, hold=hold)

        return (
            model("DV ~ a + c * x", "a + c ~ 1", "a", self.sd_a, self.pk_sigma),
            model("DV ~ b + (g + a - c) * x + 2 * a", "b + g ~ 1", "b", self.sd_b, self.pd_sigma),
        )

    @cached_property
    def data(self):
        """The first of several subjects has no PK rows."""
        rng = np.random.default_rng([self.subjects, self.replicate] if self.replicate else self.subjects)
        a, b = (rng.normal(1, sd or 0, (self.subjects, 1)) for sd in (self.sd_a, self.sd_b))
        y = rng.normal(a + 0.5 * X, self.pk_sigma)
        z = rng.normal(b + (a - 1) * X + 2 * a, self.pd_sigma)
        index = pd.MultiIndex.from_product([range(self.subjects), [1, 2], X], names=["ID", "DVID", "x"])
        data = pd.DataFrame({"DV": np.hstack([y, z]).ravel()}, index).reset_index()
        return data.query("ID > 0 or DVID == 2") if self.subjects > 1 else data

    def sample(self, approach, influence=None, **options):
        return pn.sequential.sample(*self.models, self.data, approach, influence=influence, threads=1, **options)

    def exact(self, approach, influence=None):
        """The means and covariance of NAMES."""
        n = self.subjects
        unit = np.eye(4 + 2 * n + 1)  # a, c, b, g, each subject's two effects as standard normals, and the constant
        a, c, b, g = unit[:4]
        u, v, one = unit[4 : 4 + n], unit[4 + n : -1], unit[-1]
        own_a = a + (self.sd_a or NO_VARIATION) * u
        own_b = b + (self.sd_b or NO_VARIATION) * v
        y, z = ([*rows[["ID", "x", "DV"]].itertuples(index=False)] for _, rows in self.data.groupby("DVID"))
        pk = np.array([own_a[i] + c * x - dv * one for i, x, dv in y]) / self.pk_sigma
        effect = (
            np.array([own_b[i] + (g + own_a[i] - c) * x + 2 * own_a[i] - dv * one for i, x, dv in z]) / self.pd_sigma
        )
        population, subjects, own = [0, 1], list(range(4, 4 + n)), [2, 3, *range(4 + n, 4 + 2 * n)]

        # The first stage. A power of the PD likelihood scales its residuals by that power's root.
        everything = population + subjects + own
        power = {"SIM": 1, "SMI": influence}.get(approach, 0)
        equations = np.vstack([pk, u, np.sqrt(power) * effect, v])
        unknown = everything if power else population + subjects
        first_mean, _, first_covariance = _posterior(equations, unknown, [])

        # The second stage is linear in what it is given.
        given = population if approach.startswith("PPP") else population + subjects
        sampled = [k for k in everything if k not in given]
        equations = np.vstack([effect, u, v, *([pk] if approach == "PPP&D" else [])])
        intercept, slopes, within = _posterior(equations, sampled, given)
        k = len(given)
        mapping = np.vstack([np.eye(k), slopes])
        mean = mapping @ first_mean[:k] + np.r_[np.zeros(k), intercept]
        covariance = mapping @ first_covariance[:k, :k] @ mapping.T
        covariance[k:, k:] += within
        shown = [(given + sampled).index(k) for k in range(4)]
        return mean[shown], covariance[np.ix_(shown, shown)]

    def errors(self, draws, approach, influence=None):
        """The errors of the means, in SDs, and the relative errors of the SDs."""
        mean, covariance = self.exact(approach, influence)
        sd = np.sqrt(np.diag(covariance))
        return ((draws[NAMES].mean() - mean) / sd).to_numpy(), (draws[NAMES].std() / sd - 1).to_numpy()


def _posterior(equations, unknown, given):
    """The unknowns' mean, as an intercept and slopes in those given, and their covariance."""
    design = equations[:, unknown]
    covariance = np.linalg.inv(design.T @ design)
    solution = -covariance @ design.T @ equations[:, [-1, *given]]
    return solution[:, 0], solution[:, 1:], covariance


CASES = {
    "weak feedback": Case(6, pk_sigma=0.3, pd_sigma=3.0, sd_a=1.0, sd_b=1.0),
    "strong feedback": Case(6, pk_sigma=2.0, pd_sigma=0.02, sd_a=1.0, sd_b=None),
    "strong feedback, PD effects": Case(12, pk_sigma=2.0, pd_sigma=0.05, sd_a=1.0, sd_b=0.2),
    "one subject, strong feedback": Case(1, pk_sigma=2.0, pd_sigma=0.02, sd_a=None, sd_b=None),
}
