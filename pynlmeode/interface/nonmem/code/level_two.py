"""The records of an L2 group, which share their EPSs. The likelihood takes each given those before it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from itertools import combinations_with_replacement, product

import numpy as np
from numpy.typing import NDArray

from pynlmeode.interface.nonmem.code.program import Program
from pynlmeode.interface.nonmem.code.reserved import HAS_BEGUN, PREDICTION
from pynlmeode.interface.nonmem.code.usage import Usage
from pynlmeode.interface.nonmem.declarations import Matrix
from pynlmeode.interface.nonmem.records import StreamError
from pynlmeode.model.language.expression import ONE, ZERO, Expr, apply, symbol
from pynlmeode.model.language.functions import ifelse
from pynlmeode.model.language.history import carried
from pynlmeode.problem.schedule import starts_of

MOST_LINKED = 10  # EPSs that join the records of a group

_DV = symbol("DV")


class LevelTwoGroups:
    """``slopes`` are Y's in each EPS, on the normal ``records``, and ``covariance(i, j)`` is SIGMA(i, j).

    linked: the EPSs that make the observations of some group depend on each other.
    epsilons: all those of the observations that have a linked one.
    most_earlier: the most such observations that come before another in its group.
    """

    def __init__(
        self,
        program: Program,
        usage: Usage,
        sigma: Matrix,
        slopes: Mapping[int, Expr],
        records: NDArray,
        covariance: Callable[[int, int], Expr],
    ) -> None:
        self._program = program
        self._slopes = slopes
        self._covariance = covariance
        self.linked: list[int] = []
        frame = program.dataset.frame
        if "L2" not in frame:
            return
        group = np.cumsum(program.begins | starts_of(frame["L2"].to_numpy()))
        has_epsilon = {k: (usage.values(slope) != 0) & records for k, slope in slopes.items()}

        def having(epsilons: list[int]) -> NDArray:
            return np.any([np.zeros_like(records), *map(has_epsilon.__getitem__, epsilons)], axis=0)

        for block in sigma.blocks:
            own = [k for k in slopes if block.first <= k < block.first + block.size]
            if np.bincount(group[having(own)]).max(initial=0) > 1:
                self.linked += own
        if len(self.linked) > MOST_LINKED:
            fault = f"More than the limit of {MOST_LINKED} EPSs join the records of an L2 group."
            raise StreamError(fault, program.lines["Y"])
        self.epsilons = [k for k in slopes if np.any(has_epsilon[k] & having(self.linked))]
        self.most_earlier = int(np.bincount(group[having(self.linked)]).max(initial=1)) - 1

    def _named(self, name: str, value: Expr) -> Expr:
        return self._program.variables.setdefault(name, value)

    def _linked_slopes(self) -> dict[int, Expr]:
        return {i: self._named(f"Y.slope{i + 1}", self._slopes[i]) for i in self.linked}

    def _in_group(self, name: str, first: Expr) -> Expr:
        """What the record before has handed on under this name; or, on a group's first record, ``first``."""
        goes_on = self._named("L2.goes_on", HAS_BEGUN * apply("eq", symbol("L2"), carried("l2")))
        return ifelse(goes_on, carried(name), first)

    def _is_measured(self) -> Expr:
        is_measured = apply("eq", self._program.variables["F_FLAG"], PREDICTION)
        if "MDV" in self._program.dataset.frame:
            is_measured *= apply("eq", symbol("MDV"), 0)
        return self._named("Y.is_measured", is_measured)

    def given_earlier_records(self, mean: Expr, own_variance: Expr) -> tuple[Expr, Expr]:
        """The mean and the variance of an observation, given those before it in its group.

        Given those, the linked EPSs have the mean m and the covariance P, which start at 0 and at SIGMA. So the
        observation has the mean f + h'm and the variance v = h'Ph, plus that of its other EPSs. With g = Ph and the
        residual r, it then changes m to m + g r / v and P to P - g g' / v, as in a Kalman filter.
        """
        variables = self._program.variables
        linked = self.linked
        h = self._linked_slopes()
        m = {i: self._named(f"EPS{i + 1}.mean", self._in_group(f"eps{i + 1}.mean", ZERO)) for i in linked}
        p = {}
        for i, j in combinations_with_replacement(linked, 2):
            covariance = self._in_group(f"eps{i + 1}.cov{j + 1}", self._covariance(i, j))
            p[i, j] = p[j, i] = self._named(f"EPS{i + 1}.cov{j + 1}", covariance)
        g = {i: sum((p[i, j] * h[j] for j in linked), ZERO) for i in linked}
        mean += sum((h[i] * m[i] for i in linked), ZERO)
        variance = self._named("Y.variance", own_variance + sum((h[i] * g[i] for i in linked), ZERO))

        is_measured = self._is_measured()
        for i in linked:
            variables[f"eps{i + 1}.mean"] = ifelse(is_measured, m[i] + g[i] * (_DV - mean) / variance, m[i])
        for i, j in combinations_with_replacement(linked, 2):
            variables[f"eps{i + 1}.cov{j + 1}"] = ifelse(is_measured, p[i, j] - g[i] * g[j] / variance, p[i, j])
        return mean, variance

    def with_earlier_records(self, mean: Expr, own_variance: Expr) -> dict[str, Expr]:
        """The arguments of ``ConditionalNormal`` after the mean, by name.

        The group's last few observations with a linked EPS hand on their residuals, variances and slopes h. Two of
        them have the covariance h' SIGMA h. In the place of one that is not there yet stands an independent one.
        """
        h = self._linked_slopes()

        def covariance(a: Mapping[int, Expr], b: Mapping[int, Expr]) -> Expr:
            return sum((a[i] * b[j] * self._covariance(i, j) for i, j in product(self.linked, repeat=2)), ZERO)

        variance = own_variance + covariance(h, h)
        arguments = {"Y.variance": variance}
        is_kept = self._is_measured() * ifelse(sum((slope * slope for slope in h.values()), ZERO), ONE, ZERO)

        def handed_on(name: str, later: Expr, first: Expr) -> Expr:
            """This record's value of an earlier observation's quantity. If it is kept, the ``later`` one moves in."""
            value = self._in_group(name, first)
            self._program.variables[name] = ifelse(is_kept, later, value)
            return value

        residual = _DV - mean
        slopes = [h]
        for k in range(1, self.most_earlier + 1):
            residual = handed_on(f"earlier{k}.residual", residual, ZERO)
            variance = handed_on(f"earlier{k}.variance", variance, ONE)
            slopes.append({i: handed_on(f"earlier{k}.slope{i + 1}", slopes[-1][i], ZERO) for i in self.linked})
            arguments[f"Y.residual{k}"] = residual
            arguments[f"Y.cov{k}"] = covariance(slopes[k], h)
            arguments |= {f"Y.cov{k}.{j}": covariance(slopes[k], slopes[j]) for j in range(1, k)}
            arguments[f"Y.variance{k}"] = variance
        return arguments
