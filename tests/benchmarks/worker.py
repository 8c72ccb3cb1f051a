"""One version's side of ``against_release``: ``python worker.py CHECKOUT first|default SIZE...``.

It takes pynlmeode from that checkout and the tests from this one, so what it imports from them may use public calls
only. Each line of input is a request in JSON, and gets one line of JSON back.
"""

import contextlib
import importlib
import json
import sys
import tempfile
import time
import warnings
from functools import cache, partial
from itertools import islice
from pathlib import Path
from unittest import mock


def objectives():
    """Each reference case's fit, from its own start; and NONMEM's cases at its estimates."""
    import pynlmeode as pn
    from tests.reference import cases, population

    def fit(case, at=None, **options):
        return pn.fit(population.model(case, at), cases.data(case), population.method(case), threads=1, **options)

    def degarelix(method):
        return pn.fit(population.degarelix(), cases.data("degarelix_like"), method, threads=1)

    fits = {case: partial(cases.fit, case, threads=1) for case in cases.CALLS}
    for case in population.MODELS:
        fits[case] = partial(fit, case)
        if case.startswith("nonmem"):
            fits[f"{case}, at NONMEM's estimates"] = partial(fit, case, cases.expected(case), max_iter=0)
    return fits | {f"degarelix_like, {method}": partial(degarelix, method) for method in ("lb", "foce")}


def calls(sizes, folder):
    """For each call and size, a function that prepares the call and gives it."""
    from tests.benchmarks.calls import call_names, calls_on, dense_table

    prepared = cache(partial(calls_on, folder=folder))
    return {
        f"{name}, subjects {size}": lambda name=name, size=size: prepared(size)[name]
        for size in sizes
        for name in call_names(size)
    } | {"table, 5,000 samples": dense_table}


def shapes():
    """The same for each shape and method."""
    import pynlmeode as pn
    from tests.benchmarks.calls import SHAPES

    prepared = cache(lambda name: SHAPES[name]())
    return {
        f"{name}, {method}": lambda name=name, method=method: partial(pn.fit, *prepared(name), method, threads=1)
        for name in SHAPES
        for method in ("focei", "lb")
    }


def hard(table):
    """The same for each fit in one of the tables of ``hard_fits``."""
    import pynlmeode as pn
    from tests.benchmarks import hard_fits

    makers = getattr(hard_fits, table)

    @cache
    def prepared(name):
        model, data, options = makers[name]()
        pn.fit(model, data, max_iter=0, threads=1, **options)  # a fit may be timed only once, so compile first
        call = partial(pn.fit, model, data, threads=1, **options)
        return partial(first_attempt, call) if name in hard_fits.BY_FIRST_ATTEMPT else call

    return {name: partial(prepared, name) for name in makers}


def refits():
    """The same for refits that add one covariate."""
    import pynlmeode as pn
    from tests.benchmarks.model_building import REFITS

    @cache
    def prepared(name):
        (model, data), fixed = REFITS[name]()
        return partial(pn.refit, pn.fit(model, data, threads=1), fixed=fixed, threads=1)

    return {name: partial(prepared, name) for name in REFITS}


def first_attempt(fit):
    """The fit with no other starts. Version 0.1.0 has no option for that."""
    fitting = importlib.import_module("pynlmeode.estimators.fitting")
    attempts = getattr(fitting, "_attempts", None)
    if attempts is None:
        return fit(multistart=0)
    with mock.patch.object(fitting, "_attempts", lambda *arguments: islice(attempts(*arguments), 1)):
        return fit()


def answer(parts, kind, name=None):
    if kind == "package":
        return {"folder": str(Path(sys.modules["pynlmeode"].__file__).parent)}
    if kind == "names":
        return {"names": list(parts[name]())}
    if kind == "objectives":
        fit = parts[kind]()[name]()
        return {"objective": -2 * fit.llf, "converged": bool(fit.converged)}
    call = parts[kind]()[name]()
    began = time.process_time()
    result = call()
    seconds = time.process_time() - began
    is_fit = isinstance(result, sys.modules["pynlmeode"].Fit)
    return {"seconds": seconds} | ({"objective": -2 * result.llf} if is_fit else {})


def main(checkout, starts, *sizes):
    sys.path[0] = checkout
    pn = importlib.import_module("pynlmeode")
    if starts == "first":
        pn.fit = partial(pn.fit, multistart=0)
    sys.path[0] = str(Path(__file__).resolve().parents[2])
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        parts = {
            "objectives": objectives,
            "calls": partial(calls, list(map(int, sizes)), Path(folder)),
            "shapes": shapes,
            "refits": refits,
            **{part: partial(hard, part.upper()) for part in ("ordinary", "hard", "large", "growth")},
        }
        parts = {name: cache(make) for name, make in parts.items()}
        for line in sys.stdin:
            try:
                with contextlib.redirect_stdout(sys.stderr):
                    result = answer(parts, *json.loads(line))
            except Exception as error:  # the other rows are still of use
                result = {"error": f"{type(error).__name__}: {' '.join(str(error).split())}"}
            print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
