"""The listing: a run's results for people to read, with the tags by which PsN, Pharmpy and xpose find them."""

from __future__ import annotations

from collections.abc import Iterator
from datetime import datetime
from textwrap import indent

import numpy as np

from pynlmeode.interface.nonmem.estimation import Estimation
from pynlmeode.interface.nonmem.parameter_table import parameter_table
from pynlmeode.interface.nonmem.run import Run
from pynlmeode.version import __version__

MADE_BY = "This listing was made by pynlmeode"


def _now() -> str:
    return datetime.now().astimezone().strftime("%a %b %d %H:%M:%S %Y")


def opening(text: str) -> Iterator[str]:
    """Who made the listing, and the control stream's ``text``."""
    yield _now()
    yield f"; {MADE_BY} {__version__}, not by NONMEM."
    yield text
    # Programs that read listings look for the start of this line, and choose their rules by its version.
    yield (
        "1NONLINEAR MIXED EFFECTS MODEL PROGRAM (NONMEM) VERSION 7.5.0 was NOT run. "
        f"{MADE_BY} {__version__}, and only follows its layout."
    )


def problem(run: Run, number: int) -> Iterator[str]:
    """The data's size, the notes, and the model as it was translated."""
    frame = run.dataset.frame
    observations = np.count_nonzero(frame["MDV"] == 0) if "MDV" in frame else len(frame)
    yield f"\n PROBLEM NO.:{number:10d}\n {run.stream.title}"
    yield f" NO. OF DATA RECS IN DATA SET:{len(frame):9d}"
    yield f" TOT. NO. OF OBS RECS:{observations:9d}"
    yield f" TOT. NO. OF INDIVIDUALS:{len(run.dataset.ids):9d}"
    yield from (f" NOTE: {note}" for note in run.notes)
    yield "\n THE MODEL, AS TRANSLATED:"
    yield indent(repr(run.model), "  ")


def step(estimation: Estimation, number: int, has_covariance: bool) -> Iterator[str]:
    """The results of the ``number``-th step."""
    fit = estimation.fit
    by = "its sampler" if estimation.posterior else fit.settings.estimator.title
    yield f"\n #TBLN:{number:7d}\n #METH: {estimation.step.title}"
    yield f" Carried out by pynlmeode, with {by}."
    if estimation.posterior:
        yield " The .ext file has each draw with its deviance. The objective is the conditional one, at their means."
    yield "\n #TERM:"
    if not estimation.step.searches and not fit.settings.max_iter:
        yield " The objective was evaluated, and nothing was estimated."
    elif estimation.converged:
        yield "0MINIMIZATION SUCCESSFUL"
    else:
        yield f"0MINIMIZATION TERMINATED\n WITHOUT CONVERGING{'' if estimation.posterior else f': {fit.status}'}"
    yield f" NO. OF FUNCTION EVALUATIONS USED:{fit.evaluations:9d}"
    if any(message.startswith("At a bound") for message in estimation.messages):
        yield "0PARAMETER ESTIMATE IS NEAR ITS BOUNDARY"
    yield from (f" WARNING: {message}" for message in estimation.messages)
    yield from _shrinkage(estimation)
    yield f"\n OBJECTIVE FUNCTION VALUE WITHOUT CONSTANT:    {fit.ofv:.17G}"
    yield f" OBJECTIVE FUNCTION VALUE WITH CONSTANT:       {fit.penalty - 2 * fit.llf:.17G}"
    yield f"\n #TERE:\n Elapsed estimation  time in seconds: {(estimation.posterior or fit).seconds:8.2f}"
    if has_covariance:
        yield " Elapsed covariance  time in seconds:     0.00 (it is counted with the estimation)"
    yield "1"
    yield f" #OBJV:{'*' * 44}{estimation.objective:13.3f}       {'*' * 50}"
    yield "\n ESTIMATES (OMEGA and SIGMA hold variances and covariances)\n"
    table = parameter_table(estimation.declarations, estimation.translation, estimation)
    table["fixed"] = np.where(table["fixed"], "FIX", "")
    yield indent(table.to_string(float_format="{:.6g}".format, na_rep=""), "  ")


def _shrinkage(estimation: Estimation) -> Iterator[str]:
    """100 (1 - sd(modes) / SD) for each ETA."""
    eta, _ = estimation.translation.modes(estimation.fit)
    sd = np.sqrt(np.diag(estimation.values.omega))
    if estimation.fit.settings.estimator.uses_modes and len(eta) > 1 and len(sd):
        ratios = np.divide(eta.std(axis=0, ddof=1), sd, out=np.zeros_like(sd), where=sd > 0)
        yield "\n ETASHRINKSD(%)" + "".join(f"{100 * (1 - ratio):12.4E}" for ratio in ratios)


def closing(cpu_seconds: float) -> Iterator[str]:
    yield f"\n #CPUT: Total CPU Time in Seconds, {cpu_seconds:12.3f}\nStop Time:\n{_now()}"
