"""A user's curve that finds its own starting values, as R's ``selfStart`` makes one."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pynlmeode.errors import ModelError
from pynlmeode.model.language.functions import Function


@dataclass(frozen=True)
class SelfStart(Function):
    """A traced curve whose last arguments are the ``parameters``. A saved fit keeps the curve, but not ``initial``."""

    parameters: tuple[str, ...]
    initial: Callable[..., Any]

    @property
    def covariates(self) -> int:
        """How many arguments come before the parameters."""
        return self.count - len(self.parameters)

    def starts(self, name: str, x: Sequence[NDArray], y: NDArray) -> NDArray:
        """A value for each parameter, from the covariates and the response. ``name`` is the curve's in the model."""
        given = self.initial(*(np.array(values) for values in (*x, y)))
        try:
            listed = [given[key] for key in self.parameters] if isinstance(given, Mapping) else given
            values = np.array(listed, float).reshape(len(self.parameters))
        except (KeyError, TypeError, ValueError):
            values = np.array([np.nan])
        if not np.isfinite(values).all():
            raise ModelError(
                f"The initial function of {name} must give a finite number for each of {list(self.parameters)}, in a "
                f"dict or a list; it gave {given!r:.200}."
            )
        return values


def self_start(
    model: Callable[..., Any], initial: Callable[..., Any], parameters: Sequence[str] | None = None
) -> SelfStart:
    """A self-starting curve, for a model's ``functions``.

    Parameters
    ----------
    model
        The curve, as a function of its covariates and then its parameters, written with NumPy.
    initial
        Takes an array for each covariate and then the responses. It gives the parameters' starting values, as a list or
        as a dict by their names in ``model``.
    parameters
        The names of the last arguments of ``model``. By default, all those for which ``initial`` has no array.

    Returns
    -------
    SelfStart
        To name in ``functions``.

    Examples
    --------
    >>> line = pn.self_start(lambda x, a, b: a + b * x, lambda x, y: np.polyfit(x, y, 1)[::-1])
    >>> list(pn.gnls("follicles ~ line(Time, a, b)", ovary, functions={"line": line}).params.index)
    ['a', 'b']
    """
    if not (callable(model) and callable(initial)):
        raise ModelError("self_start takes two functions: the curve, and one that gives its starting values.")
    curve = Function.trace(getattr(model, "__name__", "model"), model)
    arguments = _required_arguments(model)
    if parameters is None:
        parameters = arguments[len(_required_arguments(initial)) - 1 :]
    covariates = len(arguments) - len(parameters)
    if not (parameters and covariates > 0 and list(parameters) == arguments[covariates:]):
        raise ModelError(
            f"The curve's arguments, {arguments}, must be its covariates and then its parameters; and initial takes "
            "those covariates and then the response, as in initial(x, y)."
        )
    return SelfStart(curve.count, curve.body, tuple(parameters), initial)


def _required_arguments(function: Callable[..., Any]) -> list[str]:
    signature = inspect.signature(function).parameters
    return [name for name, argument in signature.items() if argument.default is argument.empty]
