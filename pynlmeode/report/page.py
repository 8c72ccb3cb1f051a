"""``Fit.report``: gathers the tables and figures, and fills the template with them."""

from __future__ import annotations

import platform
import re
from collections.abc import Mapping
from datetime import datetime
from importlib.metadata import version
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2

from pynlmeode.errors import ModelError
from pynlmeode.model.language.formula import LINEAR_PREDICTOR
from pynlmeode.model.model import Model
from pynlmeode.plot.marks import observed_in
from pynlmeode.report import tables
from pynlmeode.report.figures import Picture, Plan, drawn, encoded
from pynlmeode.report.parameters import parameter_table, resampled
from pynlmeode.results.fit import Fit
from pynlmeode.results.saving import write_atomically
from pynlmeode.studies.arguments import column_names
from pynlmeode.studies.covariates import GroupCovariates
from pynlmeode.version import __version__

if TYPE_CHECKING:
    from matplotlib.figure import Figure

LIBRARIES = ("numpy", "scipy", "pandas", "numba", "llvmlite", "matplotlib")  # whose versions the page gives
_LONG_VALUE = re.compile(r"(?<=': )-?\d+\.\d{10,}(e-?\d+)?")  # in a dict, as are the starts that an earlier fit gave


def write(
    fit: Fit,
    path: str | PathLike[str],
    title: str | None,
    uncertainty: Any,
    derived: Any,
    covariates: Any,
    figures: Mapping[str, Figure] | None,
    choices: Mapping[str, Any],
) -> Path:
    """The arguments are those of ``Fit.report``. ``choices`` has the ones that only its figures need."""
    path = _checked_path(path)
    observed = observed_in(fit)
    intervals = resampled(fit, uncertainty)
    draws = intervals[0].result if intervals else None
    if covariates is None:
        covariates, _ = GroupCovariates(fit, observed.observations.grouping[:1]).usual()
    covariates = column_names(covariates)
    plan = Plan(fit, observed, covariates, draws, **choices)
    summary = fit.summary()
    content = {
        "title": title or summary.title,
        "summary": summary,
        "converged": fit.converged,
        "parameters": tables.parameters(fit, parameter_table(fit, uncertainty), intervals, summary.notes),
        "model": _model_text(fit.initial_model),
        "observations": tables.observations(fit, observed),
        "covariates": tables.covariates(fit, observed, covariates),
        "settings": _settings(fit),
        "versions": _versions(),
        "written": datetime.now().astimezone().strftime("%Y-%m-%d %H:%M %Z"),
    }
    how = intervals[0].title if intervals else "the delta method"
    content["derived"] = derived and tables.derived(fit, fit.derived(derived, uncertainty=draws), how)

    own_pictures = _own_pictures(figures)
    sections: dict[str, list[Picture]] = {}
    for picture in (*map(drawn, plan.figures()), *own_pictures):
        pictures = sections.setdefault(picture.section, [])
        if not (picture.refusal and any(picture.refusal == earlier.refusal for earlier in pictures)):
            pictures.append(picture)

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("pynlmeode.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = environment.get_template("page.html").render(content, sections=sections)
    write_atomically(path, page.encode(errors="replace"))
    return path


def _checked_path(given: str | PathLike[str]) -> Path:
    """Refused now, and not after the figures are drawn."""
    path = Path(given).expanduser()
    if path.suffix.lower() not in (".html", ".htm"):
        raise ModelError(f"A report's name ends in .html; not {path.name!r}. A browser prints it to PDF.")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {path.parent} for the report.")
    return path


def _own_pictures(figures: Mapping[str, Figure] | None) -> list[Picture]:
    if figures is None:
        return []
    if not (isinstance(figures, Mapping) and all(hasattr(figure, "savefig") for figure in figures.values())):
        raise ModelError('figures takes matplotlib figures by title, as in {"By dose": pn.plot.vpc(fit, by="DOSE")}.')
    return [encoded("Further figures", str(title), "", figure) for title, figure in figures.items()]


def _model_text(model: Model) -> str:
    """The call that builds the model; or a linear model's parts, as R's calls take them."""
    if not model.is_linear:
        call = repr(model.replace(labels=None, units=None))
        return _LONG_VALUE.sub(lambda number: f"{float(number[0]):.6g}", call)
    endpoint = model.endpoints[0]
    parts = {"fixed": f"{str(endpoint.formula).partition('~')[0]}~ {model.parameters[LINEAR_PREDICTOR].terms}"}
    parts |= {f"random, by {group}": repr(level) for group, level in zip(model.grouping, model.levels, strict=False)}
    parts |= {"error": str(endpoint.error), "correlation": repr(model.correlation or "")}
    return "\n".join(f"{name}: {text}" for name, text in parts.items() if text != "''")


def _settings(fit: Fit) -> str:
    """The arguments of ``pn.fit`` that gave it."""
    return ", ".join(f"{name}={value!r}" for name, value in vars(fit.settings).items() if value is not None)


def _versions() -> dict[str, str]:
    return {"pynlmeode": __version__, "Python": platform.python_version()} | {name: version(name) for name in LIBRARIES}
