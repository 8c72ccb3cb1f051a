"""A target for exposure, such as ``"auc / MIC > 400 & trough < 20"``."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pynlmeode.errors import ModelError
from pynlmeode.model.language.expression import Expr, evaluate, names
from pynlmeode.model.language.parser import parse, suggest
from pynlmeode.problem.columns import Columns
from pynlmeode.studies.profiles import STATISTICS

_MEASURES = {name: name for name in STATISTICS} | {"peak": "cmax"}  # by each name in lower case


class Target:
    """A test of some ``measures`` of exposure, which may use the subject's covariates too."""

    def __init__(self, text: str) -> None:
        if not isinstance(text, str):
            raise ModelError(f'A target is text, such as "trough > 10"; not {text!r}.')
        self.text = text
        self._test = parse(text, "target")
        used = [_MEASURES.get(str(name).lower()) for name in names([self._test])]
        self.measures = list(dict.fromkeys(filter(None, used)))
        if not self.measures:
            hint = "".join(suggest(str(name), _MEASURES) for name in names([self._test]))
            raise ModelError(f"The target {text!r} uses none of {', '.join(_MEASURES)}.{hint}")

    def is_met(self, measures: Mapping[str, NDArray], subjects: pd.DataFrame) -> NDArray:
        """Marks those who meet it. ``measures`` are (draws, subjects), and ``subjects`` has a row for each."""

        def value(leaf: Expr) -> Any:
            if leaf.op == "symbol" and str(leaf.value).lower() in _MEASURES:
                return measures[_MEASURES[leaf.value.lower()]]
            (name,) = names([leaf])
            if name not in subjects.columns:
                raise ModelError(
                    f"The target uses {name!r}, which is neither one of {', '.join(_MEASURES)} nor a column of the "
                    f"regimen.{suggest(str(name), [*_MEASURES, *subjects.columns])}"
                )
            return Columns(subjects, ()).finite(leaf, np.arange(len(subjects)), f"The target's {name}")

        met = np.asarray(evaluate(self._test, value), float)
        if not np.isin(met, (0, 1)).all():
            raise ModelError(f'The target {self.text!r} is no test. Compare it with a value, as in "trough > 10".')
        return met
