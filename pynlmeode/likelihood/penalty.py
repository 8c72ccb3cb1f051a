"""The log prior as a function of theta, with which a likelihood can be penalised."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from pynlmeode.backend.jets import jacobian
from pynlmeode.errors import ModelError
from pynlmeode.likelihood.prior_density import COORDINATE, PriorTerm, evaluate_priors, prior_table
from pynlmeode.model.language.expression import Expr, evaluate
from pynlmeode.model.language.functions import FUNCTIONS, log
from pynlmeode.model.priors import InverseWishart, JointNormal, NormalKernel
from pynlmeode.model.transforms import FOLDED, Kind
from pynlmeode.problem.parameters import Entry
from pynlmeode.problem.priors import Priors, ScaledPrior, tied_names


class LogPrior:
    """The sum of the log densities of the priors that the user gave. A parameter without one adds nothing.

    Each density is that of the quantity that its key names, such as log(CL) or a covariance matrix. There is no
    Jacobian to theta, so the penalised optimum does not depend on how theta is laid out. A prior that is cut to a
    parameter's range is not normalised again.
    """

    def __init__(self, priors: Priors) -> None:
        self._priors = priors
        self._parameters = parameters = priors.parameters
        self._rows: list[int] = []  # of the parameter table, for each term
        self._terms: list[PriorTerm] = []
        for row, entry in enumerate(parameters.table):
            scaled = self._prior_of(entry)
            if scaled is not None:
                self._rows.append(row)
                self._terms.append(PriorTerm(scaled.prior, self._quantity(row, scaled)))
        self._densities = prior_table(self._terms, with_jacobian=False)

        self._joint = [k for k, term in enumerate(self._terms) if isinstance(term.prior, JointNormal)]
        correlation = priors.correlation([parameters.names[self._rows[k]] for k in self._joint])
        self._whitening = np.linalg.inv(np.linalg.cholesky(correlation))  # W, with W'W = inv(correlation)
        has_constant = np.array([not isinstance(self._terms[k].prior, NormalKernel) for k in self._joint], bool)
        self._joint_constant = np.log(np.diag(self._whitening))[has_constant].sum()

    def _prior_of(self, entry: Entry) -> ScaledPrior | None:
        """The entry's prior. SDs or correlations that are one parameter count once, under the first of their names."""
        if entry.held and not self._priors.as_penalty:
            return None
        if entry.kind not in (Kind.SD, Kind.CORRELATION):
            return self._priors.scalars.get(entry.name)
        block = self._parameters.blocks[entry.block]
        k = block.names.index(entry.name)
        return self._priors.for_omega(block, k) if tied_names(block, k)[0] == entry.name else None

    def _quantity(self, row: int, scaled: ScaledPrior) -> Expr:
        """What the prior is for, in terms of this row of ``Parameters.values``."""
        parameters = self._parameters
        if parameters.table[row].kind is not Kind.FIXED:
            return log(COORDINATE) if scaled.transformed else COORDINATE**scaled.power
        coefficient = parameters.fixed[row]
        if not scaled.transformed:
            return coefficient.transform.expression(COORDINATE)
        stated = parameters.model.parameters[coefficient.owner].transform
        if coefficient.transform is FOLDED:
            return log(COORDINATE)
        # A held constant has lost its transform, and its value is the natural one.
        return COORDINATE if coefficient.transform is stated else FUNCTIONS[stated.name](COORDINATE)

    def __call__(self, theta: NDArray) -> tuple[float, NDArray]:
        """The log prior and its gradient in theta. Outside a prior's support, the value is -inf."""
        x, x_slopes = self._coordinates(theta)
        scalars = evaluate_priors(self._densities, x)
        total = float(scalars.log_density.sum())
        gradient = scalars.slope @ x_slopes
        if not all(map(_is_in_support, self._terms, x)):
            total = -math.inf

        if self._joint:  # the joint density over the product of the margins, which were counted above
            z, z_slopes = self._standardised(x, x_slopes)
            whitened = self._whitening @ z
            total += 0.5 * (z @ z - whitened @ whitened) + self._joint_constant
            gradient += (z - whitened @ self._whitening) @ z_slopes

        for prior, part, root, root_slopes in self._matrices(theta):
            value, in_omega = prior.log_density(root @ root.T)
            total += value
            gradient[part] += 2 * np.sum(root_slopes * (in_omega @ root), axis=(1, 2))  # as Omega = L L'
        return total, gradient

    def information(self, theta: NDArray) -> NDArray:
        """The priors' information on theta: the curvature of -log p in each prior's own quantity, carried to theta."""
        root = self.information_root(theta)
        return root.T @ root

    def information_root(self, theta: NDArray) -> NDArray:
        """R, with a column for each entry of theta and R'R = ``information``."""
        x, x_slopes = self._coordinates(theta)
        scalars = np.sqrt(evaluate_priors(self._densities, x).precision)[:, None] * x_slopes
        if self._joint:
            _, z_slopes = self._standardised(x, x_slopes)
            scalars[self._joint] = self._whitening @ z_slopes
        rows = [scalars]

        # At its mode an inverse Wishart has the curvature (df + q + 1) / 2 tr(inv(Omega) dOmega inv(Omega) dOmega).
        for prior, part, root, root_slopes in self._matrices(theta):
            q = len(root)
            half_change = np.linalg.pinv(root) @ root_slopes
            change = (half_change + half_change.mT).reshape(len(root_slopes), q * q)
            of_block = np.zeros((q * q, len(theta)))
            of_block[:, part] = math.sqrt((prior.df + q + 1) / 2) * change.T
            rows.append(of_block)
        return np.vstack(rows)

    def refuse_impossible(self, theta: NDArray) -> None:
        """Name a parameter whose prior gives its value at theta no density."""
        x, _ = self._coordinates(theta)
        log_densities = evaluate_priors(self._densities, x).log_density
        for row, term, value, log_density in zip(self._rows, self._terms, x, log_densities, strict=True):
            if not (np.isfinite(log_density) and _is_in_support(term, value)):
                entry = self._parameters.table[row]
                what = "held value" if entry.held else "start"
                raise ModelError(f"The {what} of {entry.name} is impossible under its prior, {term.prior}. Change one.")

    def _coordinates(self, theta: NDArray) -> tuple[NDArray, NDArray]:
        """Each term's entry of ``Parameters.values``, and its derivatives in theta."""
        values, slopes = self._parameters.values(theta)
        return values[self._rows], slopes[self._rows]

    def _standardised(self, x: NDArray, x_slopes: NDArray) -> tuple[NDArray, NDArray]:
        """z = (y - mean) / sd for each of the jointly normal quantities y, and its derivatives in theta."""
        z = []
        z_slopes = []
        for k in self._joint:
            term = self._terms[k]
            mean, sd = term.prior.arguments
            ((dy_dx,),) = jacobian([term.quantity], [COORDINATE])
            z.append((_at(term.quantity, x[k]) - mean) / sd)
            z_slopes.append(_at(dy_dx, x[k]) / sd * x_slopes[k])
        return np.array(z), np.array(z_slopes)

    def _matrices(self, theta: NDArray) -> Iterator[tuple[InverseWishart, slice, NDArray, NDArray]]:
        """For each block with a prior on its covariance: that prior, its part of theta, its root L and L's slopes."""
        parameters = self._parameters
        for block, part in zip(parameters.blocks, parameters.parts, strict=True):
            if block in self._priors.matrices:
                yield self._priors.matrices[block], part, *block.root(theta[part])


def _at(expr: Expr, x: float) -> float:
    return float(evaluate(expr, lambda _: np.float64(x)))


def _is_in_support(term: PriorTerm, x: float) -> bool:
    low, high = term.prior.support
    return low <= _at(term.quantity, x) <= high
