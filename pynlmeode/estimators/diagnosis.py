"""What a modeller must be told about an optimum, and which of its parameters have standard errors.

Matrices are first put in the search's coordinates, where 1 is a large step in any parameter. The thresholds here are
on that scale, so they do not depend on units.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pynlmeode.estimators.covariance import covariance_of_values
from pynlmeode.estimators.optimizer import Coordinates
from pynlmeode.model.transforms import FOLDED, Kind
from pynlmeode.problem.parameters import Parameters

FLAT = 1e-3  # the curvature of -2 log-likelihood, over a large step, below which the data says nothing
COLLINEAR = 1e-9  # the same, as an eigenvalue of the information scaled to a unit diagonal
SADDLE = -0.1  # a curvature below this is truly negative, and not the noise of differences
ROUNDING = 1e-9  # of a large step: a parameter this near its bound is on it
UNDETERMINED_SHARE = 0.02  # a value is undetermined if a flat direction moves it by this share of a large step
ZERO_IN_ERRORS = 0.05  # an SD is at zero if it is below this many standard errors
ZERO_IN_STEPS = 1e-4  # or below this share of a large step
SINGULAR = 1e-4  # the least eigenvalue of a correlation matrix that is on its boundary
NO_SPREAD = 0.005  # a sandwich standard error below this share of the Hessian's is only what the search left of zero
UNIT_CORRELATION = 0.9995  # prints as 1.000


class Diagnosis(NamedTuple):
    """``values``, ``covariance`` and ``at_zero`` are as in ``Estimate``."""

    values: NDArray
    covariance: NDArray
    messages: list[str]
    doubtful: bool  # whether another start is worth trying
    saddle: bool = False
    at_zero: tuple[str, ...] = ()


def diagnose(
    parameters: Parameters,
    theta: NDArray,
    coordinates: Coordinates,
    hessian: NDArray | None,
    information: NDArray,
    scores: NDArray | None,
    kind: str | None,
) -> Diagnosis:
    """Examine the optimum ``theta``, and give the covariance of this ``kind``.

    ``hessian``, its expectation ``information`` and the ``scores`` (subjects, theta) are derivatives of
    -2 log-likelihood in theta. A value that is held, at a bound, on a boundary or undetermined gets no standard error.
    """
    values, jacobian = parameters.values(theta)
    names = parameters.names
    covariance = np.full((len(names), len(names)), np.nan)
    if hessian is None or not (np.isfinite(hessian).all() and np.isfinite(information).all()):
        return Diagnosis(values, covariance, [], doubtful=True)
    messages = []

    # Go to the search's coordinates, and leave out those at a bound.
    steps = coordinates.slope(theta)
    inside = np.all(np.abs(theta - coordinates.limits) > ROUNDING * steps, axis=0)
    large_change = _largest_by_row(jacobian * steps)  # of each value
    jacobian = (jacobian * steps)[:, inside]
    step_products = steps[:, None] * steps
    hessian = (hessian * step_products)[inside][:, inside]
    information = (information * step_products)[inside][:, inside]
    at_bound = (_largest_by_row(jacobian) < ROUNDING * large_change) & ~parameters.held
    if at_bound.any():
        messages.append(f"At a bound: {_listed(names, at_bound)}. Other standard errors take that as fixed.")

    flat, whitening = _split_directions(hessian, information)
    hessian_errors = np.linalg.norm(jacobian @ whitening, axis=1)
    is_zero = _is_zero(parameters, values, hessian_errors, large_change)
    on_boundary, boundary_messages = _boundaries(parameters, values, is_zero)
    undetermined = (_largest_by_row(jacobian @ flat) > UNDETERMINED_SHARE * large_change) & ~on_boundary
    saddle = bool(undetermined.any() and np.linalg.eigvalsh(flat.T @ hessian @ flat)[0] < SADDLE)
    if saddle:
        messages.append(
            f"This is a saddle, not a minimum, in {_listed(names, undetermined)}. Try other starting values."
        )
    elif undetermined.any():
        listed = _listed(names, undetermined)
        fault = f"cannot tell {listed} apart" if undetermined.sum() > 1 else f"does not determine {listed}"
        messages.append(f"The data {fault}. Hold or remove a parameter, or try other starting values.")

    if kind is not None:
        if scores is not None:
            scores = (scores * steps)[:, inside] @ whitening
        known = ~(at_bound | on_boundary | undetermined | parameters.held)
        if kind == "sandwich" and scores is not None:
            sandwich_errors = 0.5 * np.linalg.norm(jacobian @ whitening @ scores.T, axis=1)
            if (vanishing := known & (sandwich_errors < NO_SPREAD * hessian_errors)).any():
                kind = "hessian"
                messages.append(
                    f"The subjects' scores for {_listed(names, vanishing)} do not vary, so the sandwich would give no "
                    "uncertainty. All the standard errors are from the Hessian."
                )
        covariance[np.ix_(known, known)] = covariance_of_values(kind, jacobian[known] @ whitening, scores)
    at_zero = tuple(compress(names, is_zero))
    return Diagnosis(values, covariance, messages + boundary_messages, bool(undetermined.any()), saddle, at_zero)


def _largest_by_row(matrix: NDArray) -> NDArray:
    return np.abs(matrix).max(axis=1, initial=0)


def _listed(names: Sequence[str], chosen: NDArray | None = None) -> str:
    """The names, or the ``chosen`` ones, as in "a, b and c"."""
    *others, last = names if chosen is None else compress(names, chosen)
    return f"{', '.join(others)} and {last}" if others else last


def _split_directions(hessian: NDArray, information: NDArray) -> tuple[NDArray, NDArray]:
    """The directions that the data does not determine, and the rest, as the columns of two matrices.

    The first are orthonormal. The rest, W, are whitened: W' (hessian / 2) W = I, so W W' is the Hessian's covariance.
    Differences leave noise in the Hessian, so exact collinearity is looked for in the expected information.
    """
    if not len(hessian):
        return hessian, hessian
    scale = 1 / np.sqrt(np.abs(np.diag(information)) + np.finfo(float).tiny)
    eigenvalues, vectors = np.linalg.eigh(information * np.outer(scale, scale))
    collinear = (vectors * scale[:, None])[:, eigenvalues < COLLINEAR]
    n_collinear = collinear.shape[1]
    basis = np.linalg.qr(collinear, "complete")[0] if n_collinear else np.eye(len(hessian))
    rest = basis[:, n_collinear:]

    curvatures, vectors = np.linalg.eigh(rest.T @ hessian @ rest)
    directions = rest @ vectors
    curved = curvatures >= FLAT
    flat = np.concatenate([basis[:, :n_collinear], directions[:, ~curved]], axis=1)
    return flat, directions[:, curved] * np.sqrt(2 / curvatures[curved])


def _is_zero(parameters: Parameters, values: NDArray, errors: NDArray, large_change: NDArray) -> NDArray:
    """Marks the SDs, of random effects or of noise, of which only the search's own error is left."""
    folded = {coefficient.name for coefficient in parameters.free if coefficient.transform is FOLDED}
    can_vanish = np.array([entry.kind is Kind.SD or entry.name in folded for entry in parameters.table])
    tiny = (values < ZERO_IN_ERRORS * errors) | (values < ZERO_IN_STEPS * large_change)
    return can_vanish & ~parameters.held & tiny


def _boundaries(parameters: Parameters, values: NDArray, is_zero: NDArray) -> tuple[NDArray, list[str]]:
    """Which values are on the edge of their range, where a standard error means nothing; and what to say of them."""
    names = parameters.names
    messages = []
    on_boundary = is_zero.copy()
    if on_boundary.any():
        messages.append(f"At zero: {_listed(names, on_boundary)}. The data shows no such variation.")

    for number, block in enumerate(parameters.blocks):
        if not block.pairs:
            continue
        rows = np.array([row for row, entry in enumerate(parameters.table) if entry.block == number])
        sds = rows[: block.size]
        correlations = rows[block.size :]
        # The correlation of an effect that does not vary is undefined.
        undefined = np.array([on_boundary[sds[i]] or on_boundary[sds[j]] for i, j in block.pairs], bool)
        on_boundary[correlations] = undefined
        defined_values = np.where(undefined, 0, values[correlations])
        if parameters.held[correlations].all() or block.least_eigenvalue(defined_values) >= SINGULAR:
            continue
        at_one = correlations[np.abs(defined_values) > UNIT_CORRELATION]
        on_boundary[at_one] = True
        if len(at_one):
            fault = f"At the boundary of 1 or -1: {_listed([names[row] for row in at_one])}"
        else:
            effects = _listed([effect.name for effect in block.effects])
            fault = f"The covariance of {effects} is singular, on the boundary"
        messages.append(f"{fault}. Fewer random effects would do.")
    return on_boundary, messages
