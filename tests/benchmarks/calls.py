"""Each call that users make, by the number of subjects; and fits of awkward shapes. One thread, in milliseconds.

``against_release`` runs these with other versions too, so they use public calls only.
"""

import io
import tempfile
from functools import partial
from pathlib import Path

import matplotlib
import numpy as np

import pynlmeode as pn
from pynlmeode import library
from tests.benchmarks.designs import ORAL, SATURABLE, in_turn, seconds, study

SIZES = (12, 120, 1200, 12000)
FIT_METHODS = ("lb", "fo", "foce", "laplace")
QUICK_CALLS = (
    *("read", "Model", "fit, FOCEI", *(f"fit, {method}" for method in FIT_METHODS), "fit, SDE", "summary", "table"),
    *("predict", "simulate", "predictive_check, 100", "vpc, 100", "plot.goodness_of_fit", "save", "load"),
    *("plot.individuals", "plot.individuals, log"),
)
LONG_CALLS = ("bootstrap, 4", "sample, 200")  # left out at the largest size


def call_names(subjects):
    return QUICK_CALLS + LONG_CALLS if subjects < max(SIZES) else QUICK_CALLS


def calls_on(subjects, folder):
    """Each call by name, ready to run on a study of this size."""
    matplotlib.use("agg")
    model, data = study(subjects=subjects)
    noisy = study(SATURABLE + "diffusion(central) = w", subjects=subjects, start={"w": 1})
    fit = pn.fit(model, data)
    as_fitted = dict(vars(fit))
    text = folder / f"{subjects}.csv"
    saved = folder / f"{subjects}.fit"
    data.to_csv(text, index=False)
    fit.save(saved)

    def fresh():
        """The fit before it had worked anything out and kept it."""
        copy = object.__new__(type(fit))
        vars(copy).update(as_fitted)
        return copy

    def drawn(figure):
        figure.savefig(io.BytesIO())
        matplotlib.pyplot.close(figure)

    calls = {
        "read": lambda: pn.read(text),
        "Model": lambda: model.update(equations=f"{SATURABLE}# {np.random.default_rng().random()}"),
        "fit, FOCEI": lambda: pn.fit(model, data, threads=1),
        **{f"fit, {method}": partial(pn.fit, model, data, method, threads=1) for method in FIT_METHODS},
        "fit, SDE": lambda: pn.fit(*noisy, threads=1),
        "summary": lambda: str(fresh().summary()),
        "table": lambda: fresh().table(),
        "predict": lambda: pn.predict(model, data, threads=1),
        "simulate": lambda: pn.simulate(fit, seed=1, threads=1),
        "predictive_check, 100": lambda: pn.predictive_check(fit, n=100, seed=1),
        "vpc, 100": lambda: pn.vpc(fit, n=100, seed=1),
        "plot.goodness_of_fit": lambda: drawn(pn.plot.goodness_of_fit(fit)),
        "plot.individuals": lambda: drawn(pn.plot.individuals(fit)),
        "plot.individuals, log": lambda: drawn(pn.plot.individuals(fit, log=True)),
        "save": lambda: fit.save(saved),
        "load": lambda: pn.load(saved),
        "bootstrap, 4": lambda: pn.bootstrap(fit, 4, seed=1, n_jobs=1),
        "sample, 200": lambda: pn.sample(model, data, draws=200, chains=2, seed=1, threads=1),
    }
    return {name: calls[name] for name in call_names(subjects)}


def dense_table():
    """``table()`` of a new fit to two subjects with 5,000 samples each, ready to run."""
    model, data = study(ORAL, "ka + V + CL", times=np.linspace(0.1, 24, 5000), subjects=2)
    return pn.fit(model, data, max_iter=0, covariance=None, threads=1).table


def by_size(sizes=SIZES):
    yield ["Milliseconds, by subjects", *(f"{size:,}" for size in sizes)]
    with tempfile.TemporaryDirectory() as folder:
        columns = [calls_on(subjects, Path(folder)) for subjects in sizes]
        for name in columns[0]:
            times = 1e3 * in_turn([calls[name] for calls in columns if name in calls], 20 if "fit," in name else 3)
            yield [name, *times, *[""] * (len(sizes) - len(times))]


def two_doses(design):
    """With one dose level, these designs hardly tell Km from Vmax."""
    return design.assign(AMT=design.AMT * np.where(design.ID % 2, 1, 0.2))


def _many_doses():
    return pn.regimen(50, np.linspace(1, 6005, 12), every=12, count=500, subjects=120)


def _steady_state():
    return study(design=two_doses(pn.regimen(50, [1, 2, 4, 8, 12], every=12, steady_state=True, subjects=120)))


def _transit_chain(elimination, varying):
    return study(library.transit(18) + library.compartments(1) + elimination, varying, times=np.linspace(1.5, 24, 12))


def ten_random_effects(subjects=120):
    pk = library.oral() + library.compartments(3) + library.linear_elimination()
    pkpd = pk + library.effect_compartment() + library.emax("ce")
    design = pn.regimen(200, np.geomspace(0.2, 100, 12), endpoints=[1, 2], subjects=subjects)
    varying = "ka + V + CL + Q + VP + Q2 + VP2 + ke0 + E0 + EC50"
    return study(pkpd, varying, design=design, formula={1: "DV ~ cp", 2: "DV ~ effect"}, endpoint="DVID")


def occasions(count=20, subjects=120):
    times = (24 * np.arange(count)[:, None] + [1, 4, 20]).ravel()
    visits = pn.regimen(200, times, every=24, count=count, subjects=subjects)
    levels = {"ID": pn.PdDiag("V + CL ~ 1"), "OCC": "CL ~ 1"}
    design = visits.assign(OCC=visits.TIME // 24)
    return study(ORAL, "V + CL", design=design, random=levels, start={"sd(CL | OCC)": 0.2})


# Each gives a model and its data.
SHAPES = {
    "3 samples": lambda: study(design=two_doses(pn.regimen(200, [1, 6, 20], subjects=120))),
    "12 samples": study,
    "120 samples": lambda: study(times=np.linspace(0.2, 24, 120)),
    "1,200 samples": lambda: study(times=np.linspace(0.2, 24, 1200)),
    "500 doses, linear": lambda: study(ORAL, "ka + V + CL", design=_many_doses()),
    "500 doses, saturable": lambda: study(design=two_doses(_many_doses())),
    "Steady state, saturable": _steady_state,
    "20 states, linear": lambda: _transit_chain(library.linear_elimination(), "MTT + V + CL"),
    "20 states, saturable": lambda: _transit_chain(library.michaelis_menten(), "MTT + V + Vmax"),
    "10 random effects": ten_random_effects,
    "20 occasions": occasions,
}


def _milliseconds(model, data, method):
    fits = []
    taken = 1e3 * seconds(lambda: fits.append(pn.fit(model, data, method, threads=1).converged), 3)
    return taken if all(fits) else "not converged"


def by_shape():
    yield ["Milliseconds, 120 subjects", "FOCEI", "Lindstrom-Bates"]
    for name, make in SHAPES.items():
        model, data = make()
        yield [name, *(_milliseconds(model, data, method) for method in ("focei", "lb"))]
