"""``Fit``: an estimate with its model and data. Whatever is derived is worked out when first asked for.

Its bases each have one job: ``ParameterEstimates``, ``GroupEffects``, ``Predictions`` and ``FittedValues``.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar

import pandas as pd

from pynlmeode.model.model import Model
from pynlmeode.model.preparation import RowChoice
from pynlmeode.problem.problem import Problem
from pynlmeode.problem.rows import Source
from pynlmeode.results import saving
from pynlmeode.results.estimate import Estimate, Settings
from pynlmeode.results.fitted_model import fitted_at, model_at
from pynlmeode.results.fitted_values import FittedValues
from pynlmeode.results.summary import Summary, summarise


class Fit(FittedValues):
    """A fitted model. Names follow statsmodels where it has one.

    ``ofv`` is NONMEM's objective: -2 ``llf`` less N log(2 pi). ``messages`` holds whatever the fit warned of.
    """

    SAVED_AS = "fit"  # the kind of result, in its file
    _source: Source | None = None
    report: ClassVar[Callable[..., Path]]  # is ``pynlmeode.report.report``, since drawing lies above this layer
    check_approximation: ClassVar[Callable[..., pd.DataFrame]]  # is from ``estimators/importance.py``, likewise
    _made_exact: ClassVar[Callable[..., Fit]]  # and so is this

    @property
    def source(self) -> Source:
        """The data that the call was given, and how it chose rows from that; for the package's own use."""
        return self._source or Source(self.data, RowChoice())

    def chosen_from(self, source: Source) -> Fit:
        """This fit, knowing its ``source``; for the package's own use."""
        if source.rows != RowChoice() or not source.whole:
            self._source = source._replace(data=source.data.copy())
        return self

    @cached_property
    def model(self) -> Model:
        """The model at the estimates, with the fit's factor levels, centres and route of dosing.

        ``pn.predict`` and ``pn.simulate`` give the fit's numbers from it. ``initial_model`` is the model as given.
        """
        return model_at(self.initial_model, fitted_at(self._parameters, self.estimate.values, self.start_values()))

    # Showing and keeping

    def summary(self) -> Summary:
        """The fit as a report: print it, or show it in a notebook.

        Returns
        -------
        Summary
            The model, the search, any warnings, and the estimates.

        Examples
        --------
        >>> print(fit.summary().title)
        Nonlinear mixed-effects model fitted by FOCE with interaction
        """
        return summarise(self)

    def __repr__(self) -> str:
        if self.converged:
            state = "converged"
        elif not self.settings.max_iter:
            state = "at the start"
        else:
            state = "not converged"
        return f"<Fit by {self.method}, {state}: ofv {self.ofv:.3f}, {self.nobs} observations. See .summary()>"

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()

    def save(self, path: str | PathLike[str]) -> None:
        """Write the model, data and results to one file at ``path``, which ``pn.load`` reads.

        Parameters
        ----------
        path
            The file. One that exists is replaced.

        Examples
        --------
        >>> fit.save("theoph.fit")
        >>> pn.load("theoph.fit").ofv == fit.ofv
        True
        """
        saving.write(path, self.SAVED_AS, self.to_plain())

    def to_plain(self) -> dict[str, Any]:
        """What ``save`` writes; for the package's own use."""
        names = self._parameters.names
        return saving.fit_to_plain(self._bound_model, self.data, names, self.settings, self.estimate, self._source)

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any], file_format: int) -> Fit:
        """The reverse of ``to_plain``; for the package's own use."""
        problem, settings, estimate, source = saving.fit_from_plain(plain, file_format)
        return Fit(problem, settings, estimate).chosen_from(source)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self._bound_model, self.data, self.settings, self.estimate), {"_source": self._source}


def _restore(model: Model, data: pd.DataFrame, settings: Settings, estimate: Estimate) -> Fit:
    """Unpickle a fit. Its problem is not pickled, but bound anew."""
    return Fit(Problem(model, data, searching=settings.max_iter > 0), settings, estimate)
