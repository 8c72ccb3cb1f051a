"""The report is one safe page, has the fit's numbers, and suits every kind of fit."""

import base64
import io
import warnings
from html.parser import HTMLParser

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import pynlmeode as pn
from pynlmeode.report import figures
from tests.models import THEOPH, lines, theoph

MARKUP = '<script>alert("x")</script> & {{ 7 * 7 }} $\\bad{$'
BOLUS = "cp = central / V\nd/dt(central) = -CL * cp\n"
PK = {"CL": 2, "V": 10, "sd(CL)": 0.3}
VISITS = pd.DataFrame({"ID": np.repeat(range(30), 5), "TIME": [1, 2, 3, 4, 5] * 30, "ARM": np.repeat(["a", "b"], 75)})


class Page(HTMLParser):
    """A page's tags with their attributes, its text, and its tables' rows by their first cell."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self._rows, self._in_cell = [], "", [], False
        self.feed(path.read_text(encoding="utf-8"))
        self.rows = {row[0]: row[1:] for row in reversed(self._rows)}
        self.images = [attributes for tag, attributes in self.tags if tag == "img"]
        self.titles = [image["alt"] for image in self.images]

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        self._in_cell = tag in ("td", "th")
        if tag == "tr":
            self._rows.append([])
        elif self._in_cell:
            self._rows[-1].append("")

    def handle_endtag(self, tag):
        self._in_cell = False

    def handle_data(self, text):
        self.text += text
        if self._in_cell:
            self._rows[-1][-1] += text

    def cell(self, name, heading):
        return self.rows[name][self.rows["Parameter"].index(heading)]


@pytest.fixture(autouse=True)
def small_figures(monkeypatch):
    matplotlib.use("agg")
    monkeypatch.setattr(figures, "DPI", 20)
    yield
    plt.close("all")


@pytest.fixture
def without_figures(monkeypatch):
    monkeypatch.setattr(figures.Plan, "figures", lambda plan: [])


@pytest.fixture(scope="module")
def fit():
    return pn.fit(THEOPH.update(labels={"CL": "Clearance"}, units={"CL": "L/h", "DV": "mg/L"}), theoph())


def simulated_fit(model, design):
    return pn.fit(model, pn.simulate(model, design, seed=1).drop(columns=["SIM", "MIX"], errors="ignore"), multistart=0)


def on_visits(formula, equations="", **start):
    start |= {"b": 0.3, "b.ARM[T.b]": 0.5, "sd(b)": 0.8}
    return simulated_fit(pn.Model(formula, equations, fixed="b ~ ARM", random="b ~ 1", start=start), VISITS)


def on_bolus(formula="DV ~ cp", equations="", start=None, endpoints=None, **options):
    model = pn.Model(formula, BOLUS + equations, random="CL ~ 1", transform="log", start=PK | (start or {}), **options)
    return simulated_fit(model, pn.regimen(100, [0.5, 2, 4, 8, 14], subjects=20, endpoints=endpoints))


def two_endpoints():
    start = {"E0": 50, "sigma[1]": 0.3, "sigma[2]": 1}
    return on_bolus({1: "DV ~ cp", 2: "DV ~ E0 / (1 + cp)"}, "", start, [1, 2], endpoint="DVID", lloq={1: 1.0})


def sequential():
    pk = pn.Model("DV ~ cp", BOLUS, random="CL ~ 1", transform="log", start=PK, labels={"DV": "Drug"})
    effect = pn.Model("DV ~ E0 / (1 + cp)", start={"E0": 40}, labels={"DV": "Pulse"})
    return pn.sequential.fit(pk, effect, two_endpoints().data, "IPP")


def own_likelihood():
    model = pn.Model("y ~ LogLikelihood(-(y - a - x)^2 / 2)", random="a ~ 1", start={"a": 1})
    return pn.fit(model, lines())


def nested():
    wafer = pn.datasets.load("wafer")
    return pn.lme("current ~ voltage + I(voltage^2)", wafer, random="~ 1 | Wafer/Site")


MIXTURE = {"mixture": {"slow": 0.4, "fast": 0.6}, "fixed": "CL ~ MIX"}
# Each kind of fit, and a figure that its report must have.
KINDS = {
    "two endpoints": (two_endpoints, "DVID 1: normalised prediction distribution errors"),
    "counts": (lambda: on_visits("DV ~ Poisson(exp(b))"), "Forest plot"),
    "ordinal": (lambda: on_visits("DV ~ Ordinal(expit(-b), expit(c - b))", c=1.5), "Visual predictive check"),
    "events": (lambda: on_visits("DV ~ Hazard(0.3 * exp(b))"), "Kaplan-Meier predictive check"),
    "own likelihood": (own_likelihood, "Histograms"),
    "mixture": (lambda: on_bolus(start={"CL.MIX[T.slow]": -1.2, "sigma": 0.2}, **MIXTURE), "Forest plot"),
    "diffusion": (
        lambda: on_bolus(equations="diffusion(central) = w", start={"w": 3, "sigma": 0.2}),
        "Smoothed states",
    ),
    "lme": (nested, "Measurements and fitted curves"),
    "gls": (lambda: pn.gls("uptake ~ Type + Treatment", pn.datasets.load("co2")), "Predictions and residuals"),
    "gnls": (
        lambda: pn.gnls(
            "uptake ~ SSasympOff(conc, A, lrc, c0)", pn.datasets.load("co2"), params=["A ~ Type", "lrc + c0 ~ 1"]
        ),
        "Visual predictive check",
    ),
    "sequential": (sequential, "Pulse: visual predictive check"),
    "saem": (lambda: pn.refit(on_bolus(start={"sigma": 0.2}), method="saem", seed=1), "The search"),
    "control stream": (lambda: pn.nonmem.read(pn.nonmem.example()).fit(), "Measurements and fitted curves"),
}
WITHOUT_SOME = {"own likelihood": "simulated", "gls": "no TIME"}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_fit_has_its_estimates_and_its_figures(kind, tmp_path):
    make, title = KINDS[kind]
    with warnings.catch_warnings(action="ignore", category=pn.ConvergenceWarning):
        fit = make()
    page = Page(fit.report(tmp_path / "report.html", n=20))
    for name, estimate in fit.estimates["estimate"].items():
        assert float(page.cell(name, "Estimate")) == pytest.approx(estimate, rel=0.005)
    assert title in page.titles
    assert WITHOUT_SOME[kind] in page.text if kind in WITHOUT_SOME else "not shown" not in page.text
    assert "nan" not in page.text.lower().split()
    assert not plt.get_fignums()


def test_a_likelihood_is_not_drawn_as_a_curve_through_the_response():
    with pytest.raises(pn.ModelError, match="no curve"):
        pn.plot.individuals(own_likelihood(), x="x")


def test_the_page_stands_alone_and_users_text_stays_text(tmp_path):
    data = theoph().assign(
        GROUP=lambda d: np.where(d["ID"] % 2, MARKUP, "plain"), NAME=lambda d: "Pat" + d["ID"].astype(str)
    )
    texts = dict.fromkeys(["CL", "DV", "TIME", "GROUP"], MARKUP[:30])
    fit = pn.fit(THEOPH.update(equations=f"{THEOPH.equations}# {MARKUP}", fixed="V ~ GROUP", labels=texts), data)
    own, ax = plt.subplots()
    ax.plot([1, 2])
    page = Page(fit.report(tmp_path / "report.html", title=MARKUP, figures={MARKUP: own}, n=20))
    assert page.text.count(MARKUP) >= 5 and page.titles[-1] == MARKUP
    assert not {"script", "link", "iframe", "object"} & {tag for tag, _ in page.tags}
    assert all(attributes["href"].startswith("#") for tag, attributes in page.tags if tag == "a")
    for image in page.images:
        assert plt.imread(io.BytesIO(base64.b64decode(image["src"].removeprefix("data:image/png;base64,")))).std() > 0
    assert "Pat1" not in page.text and str(tmp_path) not in page.text
    assert plt.fignum_exists(own.number)


def test_the_table_has_units_cv_shrinkage_and_resampled_intervals(fit, tmp_path, without_figures):
    study = pn.bootstrap(fit, 8, seed=1, n_jobs=1)
    sir = pn.sir(fit, 50, seed=1, n_jobs=1)
    page = Page(fit.report(tmp_path / "a.html", uncertainty=[study, sir], derived={"Half-life": "log(2) * V / CL"}))
    estimates = fit.estimates["estimate"]
    assert page.rows["CL"][:2] == ["Clearance", "L/h"] and page.cell("sigma", "Unit") == "mg/L"
    sd = estimates["sd(ka)"]
    assert page.cell("sd(ka)", "CV %") == f"{100 * np.sqrt(np.exp(sd**2) - 1):.1f}"
    assert page.cell("sd(ka)", "Shrinkage %") == f"{100 * (1 - fit.random_effects['ID']['ka'].std() / sd):.1f}"
    assert page.cell("V", "Bootstrap 95% CI") == "{:.1f} to {:.1f}".format(*study.draws()["V"].quantile([0.025, 0.975]))
    assert page.cell("V", "SIR 95% CI") == "{:.1f} to {:.1f}".format(*sir.intervals().loc["V", ["lower", "upper"]])
    assert page.rows["Half-life"][0] == f"{np.log(2) * estimates['V'] / estimates['CL']:.2f}"
    assert page.rows["DV (mg/L)"] == ["5.275 (0 to 11.4)", "12", "132"]
    assert page.rows["Wt"] == ["70.5 (54.6 to 86.4)"]

    for other in (pn.refit(fit, fixed="CL ~ I(Wt - 70)"), pn.fit(THEOPH, theoph().query("ID > 2"))):
        for result in (study, sir):
            with pytest.raises(pn.ModelError, match="of another fit"):
                pn.parameter_table(other, result)


def test_a_fit_that_has_not_converged_says_so_first(tmp_path, without_figures):
    with pytest.warns(pn.ConvergenceWarning):
        fit = pn.fit(THEOPH.update(start={"CL": 20}, hold={"ka": 1.5}), theoph(), max_iter=1, multistart=0)
    page = Page(fit.report(tmp_path / "a.html"))
    assert page.text.index("has not converged") < page.text.index(fit.messages[0]) < page.text.index("Objective")
    assert page.cell("ka", "Estimate") == "1.50 (held)"


def test_bad_requests_are_refused_and_write_nothing(fit, tmp_path):
    path = tmp_path / "a.html"
    for call, message in [
        (lambda: fit.report(tmp_path / "study.csv"), "ends in .html"),
        (lambda: fit.report(tmp_path / "absent" / "a.html"), "no folder"),
        (lambda: fit.report(path, x="TME"), "no column 'TME'"),
        (lambda: fit.report(path, covariates="AGE"), "no column 'AGE'"),
        (lambda: fit.report(path, uncertainty=True), "pn.bootstrap or pn.sir"),
        (lambda: fit.report(path, uncertainty=fit.estimates), "pn.bootstrap or pn.sir"),
        (lambda: fit.report(path, figures=[1]), "figures by title"),
    ]:
        with pytest.raises((pn.ModelError, pn.DataError, FileNotFoundError), match=message):
            call()
    assert not list(tmp_path.iterdir())
