"""Each call that users make, by the number of subjects; and fits of awkward shapes. One thread, in milliseconds."""

import io
import tempfile
from pathlib import Path

import matplotlib
import numpy as np

import pynlmeode as pn
from pynlmeode import library
from tests.benchmarks.designs import ORAL, SATURABLE, in_turn, seconds, study

SIZES = (12, 120, 1200, 12000)


def _calls(subjects, folder):
    model, data = study(subjects=subjects)
    fit, text, saved = pn.fit(model, data), folder / f"{subjects}.csv", folder / f"{subjects}.fit"
    data.to_csv(text, index=False)
    noisy = study(SATURABLE + "diffusion(central) = w", subjects=subjects, start={"w": 1})

    def fresh():
        return pn.Fit(fit.problem, fit.settings, fit.estimate)

    def drawn(figure):
        figure.savefig(io.BytesIO())
        matplotlib.pyplot.close(figure)

    return {
        "read": lambda: pn.read(text),
        "Model": lambda: model.update(equations=f"{SATURABLE}# {np.random.default_rng().random()}"),
        "fit, FOCEI": lambda: pn.fit(model, data, threads=1),
        **{
            f"fit, {method}": lambda method=method: pn.fit(model, data, method, threads=1)
            for method in ("lb", "fo", "foce", "laplace")
        },
        "fit, SDE": lambda: pn.fit(*noisy, threads=1),
        "summary": lambda: str(fresh().summary()),
        "table": lambda: fresh().table(),
        "predict": lambda: pn.predict(model, data, threads=1),
        "simulate": lambda: pn.simulate(fit, seed=1, threads=1),
        "predictive_check, 100": lambda: pn.predictive_check(fit, n=100, seed=1),
        "vpc, 100": lambda: pn.vpc(fit, n=100, seed=1),
        "plot.goodness_of_fit": lambda: drawn(pn.plot.goodness_of_fit(fit)),
        "save": lambda: fit.save(saved),
        "load": lambda: pn.load(saved),
        **({"bootstrap, 4": lambda: pn.bootstrap(fit, 4, seed=1, n_jobs=1)} if subjects < 10_000 else {}),
        **(
            {"sample, 200": lambda: pn.sample(model, data, draws=200, chains=2, seed=1, threads=1)}
            if subjects < 10_000
            else {}
        ),
    }


def by_size(sizes=SIZES):
    matplotlib.use("agg")
    yield ["Milliseconds, by subjects", *(f"{size:,}" for size in sizes)]
    with tempfile.TemporaryDirectory() as folder:
        columns = [_calls(subjects, Path(folder)) for subjects in sizes]
        for name in columns[0]:
            times = 1e3 * in_turn([calls[name] for calls in columns if name in calls], 20 if "fit," in name else 3)
            yield [name, *times, *[""] * (len(sizes) - len(times))]


def _two_doses(design):
    """With one dose level, these designs hardly tell Km from Vmax."""
    return design.assign(AMT=design.AMT * np.where(design.ID % 2, 1, 0.2))


def _shapes():
    sparse = pn.regimen(200, [1, 6, 20], subjects=120)
    yield "3 samples", study(design=_two_doses(sparse))
    yield "12 samples", study()
    yield "120 samples", study(times=np.linspace(0.2, 24, 120))
    yield "1,200 samples", study(times=np.linspace(0.2, 24, 1200))
    doses = pn.regimen(50, np.linspace(1, 6005, 12), every=12, count=500, subjects=120)
    yield "500 doses, linear", study(ORAL, "ka + V + CL", design=doses)
    yield "500 doses, saturable", study(design=_two_doses(doses))
    steady = pn.regimen(50, [1, 2, 4, 8, 12], every=12, steady_state=True, subjects=120)
    yield "Steady state, saturable", study(design=_two_doses(steady))
    chain = library.transit(18) + library.compartments(1)
    yield (
        "20 states, linear",
        study(chain + library.linear_elimination(), "MTT + V + CL", times=np.linspace(1.5, 24, 12)),
    )
    yield (
        "20 states, saturable",
        study(chain + library.michaelis_menten(), "MTT + V + Vmax", times=np.linspace(1.5, 24, 12)),
    )
    pkpd = (
        library.oral()
        + library.compartments(3)
        + library.linear_elimination()
        + library.effect_compartment()
        + library.emax("ce")
    )
    both = pn.regimen(200, np.geomspace(0.2, 100, 12), endpoints=[1, 2], subjects=120)
    random = "ka + V + CL + Q + VP + Q2 + VP2 + ke0 + E0 + EC50"
    yield (
        "10 random effects",
        study(pkpd, random, design=both, formula={1: "DV ~ cp", 2: "DV ~ effect"}, endpoint="DVID"),
    )
    visits = pn.regimen(200, (24 * np.arange(20)[:, None] + [1, 4, 20]).ravel(), every=24, count=20, subjects=120)
    levels = {"ID": pn.PdDiag("V + CL ~ 1"), "OCC": "CL ~ 1"}
    yield (
        "20 occasions",
        study(ORAL, "V + CL", design=visits.assign(OCC=visits.TIME // 24), random=levels, start={"sd(CL | OCC)": 0.2}),
    )


def _milliseconds(model, data, method):
    fits = []
    taken = 1e3 * seconds(lambda: fits.append(pn.fit(model, data, method, threads=1).converged), 3)
    return taken if all(fits) else "not converged"


def by_shape():
    yield ["Milliseconds, 120 subjects", "FOCEI", "Lindstrom-Bates"]
    for name, (model, data) in _shapes():
        yield [name, *(_milliseconds(model, data, method) for method in ("focei", "lb"))]
