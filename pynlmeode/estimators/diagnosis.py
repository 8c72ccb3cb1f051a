"""The covariance of the estimates, and what a modeller must be told about an optimum."""

from __future__ import annotations

from itertools import compress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pynlmeode.estimators.optimizer import Coordinates
from pynlmeode.model.transforms import FOLDED
from pynlmeode.problem.parameters import Parameters

FLAT = 1e-3  # the curvature of -2 log-likelihood, over a large step, below which the data says nothing
COLLINEAR = 1e-9  # the same, as an eigenvalue of the information scaled to a unit diagonal


class Diagnosis(NamedTuple):
    values: NDArray
    covariance: NDArray
    messages: list[str]
    doubtful: bool  # whether another start is worth trying
    saddle: bool = False


def _listed(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _undetermined(hessian: NDArray, information: NDArray) -> tuple[NDArray, NDArray]:
    """Orthonormal bases of the directions that the data does not determine, and of the rest.

    Differences leave noise in the Hessian, so exact collinearity is looked for in the expected information.
    """
    scale = 1 / np.sqrt(np.abs(np.diag(information)) + 1e-300)
    values, vectors = np.linalg.eigh(information * np.outer(scale, scale))
    collinear = (vectors * scale[:, None])[:, values < COLLINEAR]
    basis = np.linalg.qr(collinear, "complete")[0] if collinear.size else np.eye(len(hessian))
    lost, rest = basis[:, : collinear.shape[1]], basis[:, collinear.shape[1] :]
    values, vectors = np.linalg.eigh(rest.T @ hessian @ rest)
    return np.c_[lost, rest @ vectors[:, values < FLAT]], rest @ vectors[:, values >= FLAT]


def diagnose(
    parameters: Parameters,
    theta: NDArray,
    coordinates: Coordinates,
    hessian: NDArray | None,
    information: NDArray,
    scores: NDArray | None,
    kind: str | None,
) -> Diagnosis:
    """``hessian`` and each subject's ``scores`` are those of -2 log-likelihood, in theta."""
    values, jacobian = parameters.values(theta)
    names = np.array(parameters.names)
    covariance = np.full((len(names), len(names)), np.nan)
    if hessian is None or not (np.isfinite(hessian).all() and np.isfinite(information).all()):
        return Diagnosis(values, covariance, [], True)
    messages, slope = [], coordinates.slope(theta)
    inside = np.all(np.abs(theta - coordinates.limits) > 1e-9 * slope, axis=0)
    reach = np.abs(jacobian * slope).max(axis=1, initial=0)  # of each value, over a large step
    jacobian, square = (jacobian * slope)[:, inside], np.ix_(inside, inside)
    curvature, information = ((matrix * np.outer(slope, slope))[square] for matrix in (hessian, information))
    unknown = (np.abs(jacobian).max(axis=1, initial=0) < 1e-9 * reach) & ~parameters.held
    if unknown.any():
        messages.append(f"At a bound: {_listed(list(names[unknown]))}. Other standard errors take that as fixed.")

    lost, rest = _undetermined(curvature, information) if inside.any() else (curvature, curvature)
    inverse = 2 * rest @ np.linalg.solve(rest.T @ curvature @ rest, rest.T)
    boundary, notes = _boundaries(parameters, values, np.sqrt(np.sum(jacobian @ inverse * jacobian, axis=1)), reach)
    adrift = (np.abs(jacobian @ lost).max(axis=1, initial=0) > 0.02 * reach) & ~boundary
    saddle = lost.size > 0 and np.linalg.eigvalsh(lost.T @ curvature @ lost)[0] < -0.1
    if adrift.any():
        what = _listed(list(names[adrift]))
        cause = f"cannot tell {what} apart" if adrift.sum() > 1 else f"does not determine {what}"
        messages.append(
            f"This is a saddle, not a minimum, in {what}. Try other starting values."
            if saddle
            else f"The data {cause}. Hold or remove a parameter, or try other starting values."
        )
    if scores is not None and kind != "hessian":
        scaled = (scores * slope)[:, inside]
        product = 0.25 * scaled.T @ scaled
        inverse = (
            inverse @ product @ inverse
            if kind == "sandwich"
            else rest @ np.linalg.pinv(rest.T @ product @ rest) @ rest.T
        )
    if kind is not None:
        known = ~(unknown | boundary | adrift | parameters.held)
        covariance = np.where(np.outer(known, known), jacobian @ inverse @ jacobian.T, np.nan)
    return Diagnosis(values, covariance, [*messages, *notes], bool(adrift.any()), bool(saddle and adrift.any()))


def _boundaries(parameters: Parameters, values: NDArray, se: NDArray, reach: NDArray) -> tuple[NDArray, list[str]]:
    """Which values are on the edge of their range, where a standard error means nothing."""
    names, messages = parameters.names, []
    folded = {c.name for c in parameters.free if c.transform is FOLDED}
    sds = [name.startswith("sd(") or name in folded for name in names]
    edge = np.array(sds) & ~parameters.held & ((values < 0.05 * se) | (values < 1e-4 * reach))
    if edge.any():
        messages.append(f"At zero: {_listed(list(compress(names, edge)))}. The data shows no such variation.")
    at = len(parameters.fixed)
    for block in parameters.blocks:
        zero, cors = edge[at : at + block.size], slice(at + block.size, at + len(block.names))
        edge[cors] = [zero[i] or zero[j] for i, j in block.pairs]
        if not block.held[block.size :].all() and block.least_eigenvalue(values[cors] * ~edge[cors]) < 1e-4:
            unit = ~edge[cors] & (np.abs(values[cors]) > 0.9995)
            edge[cors] |= unit
            ones = list(compress(names[cors], unit))
            effects = _listed([effect.name for effect in block.effects])
            messages.append(
                f"At the boundary of 1 or -1: {_listed(ones)}. Fewer random effects would do."
                if ones
                else f"The covariance of {effects} is singular, on the boundary. Fewer random effects would do."
            )
        at += len(block.names)
    return edge, messages
