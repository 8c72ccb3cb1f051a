"""The result of a cross-check."""

from __future__ import annotations

import html
import textwrap
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path

import pandas as pd

from pynlmeode.errors import ModelError
from r_compat.refitting import RFit
from r_compat.translation import Translation

COLUMNS = ["kind", "ours", "R", "difference", "tolerance", "agrees"]
LINE_WIDTH = 100


@dataclass(frozen=True, repr=False)
class Report:
    """A fit beside R's. Print it, or show it in a notebook.

    Attributes
    ----------
    status
        ``"agrees"``, ``"differs"``, ``"inconclusive"`` (the numbers are near, but the fit has not converged or
        is on a bound), ``"failed"`` (R did), ``"inexpressible"`` or ``"unavailable"`` (no R).
    verdict
        The same in a sentence, with any cause. ``notes`` say what else bears on it.
    table
        Columns ``kind ours R difference tolerance agrees``, with ``agrees`` missing on a row that is not judged.
        For each random effect and each kind of prediction, it has the value that is furthest out.
    random_effects, predictions
        Every one of those values, in the same columns.
    seconds
        The time of each fit, under ``"ours"`` and ``"R"``.
    r_fit
        R's own results.
    """

    status: str
    verdict: str
    seconds: dict[str, float]
    notes: tuple[str, ...] = ()
    tolerances: str = ""
    table: pd.DataFrame = field(default_factory=lambda: pd.DataFrame(columns=COLUMNS))
    random_effects: pd.DataFrame = field(default_factory=lambda: pd.DataFrame(columns=COLUMNS))
    predictions: pd.DataFrame = field(default_factory=lambda: pd.DataFrame(columns=COLUMNS))
    r_fit: RFit | None = None
    translation: Translation | None = None

    @property
    def agrees(self) -> bool:
        """Whether both sides reached an optimum of the same model, and every judged row is within its tolerance."""
        return self.status == "agrees"

    def __bool__(self) -> bool:
        return self.agrees

    def _translated(self) -> Translation:
        if self.translation is None:
            raise ModelError(f"There is no script. {self.verdict}")
        return self.translation

    @property
    def script(self) -> str:
        """The R script."""
        return self._translated().script

    def write(self, folder: str | PathLike[str]) -> Path:
        """Write ``model.R``, ``helpers.R`` and ``data.csv``, which run without Python; give the path of the first.

        Parameters
        ----------
        folder
            Where to write them.

        Returns
        -------
        pathlib.Path
            ``model.R``.

        Examples
        --------
        >>> r_compat.crosscheck(pn.lme("follicles ~ Time", ovary, "~ 1 | Mare")).write("mares").name
        'model.R'
        """
        return self._translated().write(folder)

    def _shown(self) -> pd.DataFrame:
        formats = {"ours": "{:.6g}", "R": "{:.6g}", "difference": "{:.1e}", "tolerance": "{:.1e}"}
        shown = {name: self.table[name].map(text.format).replace("nan", "") for name, text in formats.items()}
        marks = self.table["agrees"].astype(object).map({True: "ok", False: "DIFFERS"}).fillna("not judged")
        return pd.DataFrame(shown).assign(**{"": marks.to_numpy()})

    def _remarks(self) -> list[str]:
        if self.r_fit is None:
            return list(self.notes)
        times = f"Time: {self.seconds['ours']:.3g} s here, {self.seconds['R']:.3g} s in {self.r_fit.version}."
        return [*self.notes, self.tolerances, times]

    def __repr__(self) -> str:
        table = [self._shown().to_string()] if len(self.table) else []
        remarks = "\n".join(textwrap.fill(text, LINE_WIDTH) for text in self._remarks())
        return "\n\n".join(filter(None, [textwrap.fill(self.verdict, LINE_WIDTH), *table, remarks]))

    def _repr_html_(self) -> str:
        remarks = "".join(f"<p>{html.escape(text)}</p>" for text in self._remarks())
        table = self._shown().to_html() if len(self.table) else ""
        return f"<p><b>{html.escape(self.verdict)}</b></p>{table}{remarks}"
