"""From the probabilities of ``$MIX`` to a mixture's shares."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pynlmeode.interface.nonmem.code.leaves import MIXNUM, Element, elements, raise_refusals
from pynlmeode.interface.nonmem.code.program import Program
from pynlmeode.interface.nonmem.code.values import ModelValues
from pynlmeode.interface.nonmem.records import StreamError
from pynlmeode.model.language.expression import ZERO, Expr, apply, evaluate, leaves, level, symbol
from pynlmeode.model.mixture import MIX, share_name
from pynlmeode.problem.subject_shares import are_probabilities


class Shares:
    """The classes are called "1", "2", ...

    Usually each probability but one is a THETA that has no other use. The shares are then the model's parameters.
    Any other probabilities are lines of the equations.

    thetas: for each THETA that has become a share, the name of that.
    lines: otherwise, each class's line, by its name.
    """

    def __init__(self, program: Program, others: Sequence[Expr], line: int) -> None:
        """``others`` are the model's other expressions."""
        self._program = program
        self._probabilities = probabilities = program.shares
        raise_refusals(probabilities)
        own = elements(probabilities, "THETA")
        for leaf in leaves(probabilities):
            if leaf not in own and program.column(leaf) is None:
                what = leaf.value if isinstance(leaf.value, Element) else "an earlier record"
                raise StreamError(f"A probability in $MIX cannot depend on {what}.", line)
        self.classes = [str(number) for number in range(1, len(probabilities) + 1)]
        self._start = self.at(program.declarations.values.theta)
        if not are_probabilities(self._start.T).all():
            raise StreamError("At the initial values, $MIX's probabilities must sum to 1, and none be negative.", line)

        by_class = dict(zip(self.classes, probabilities, strict=True))
        self.thetas = {p.value.place[0]: share_name(name) for name, p in by_class.items() if p in own}
        are_thetas = len(leaves(probabilities)) == len(self.thetas) == len(probabilities) - 1
        has_other_use = program.has_prior or not set(own).isdisjoint(leaves(others))
        self.lines: dict[str, Expr] = {}
        if has_other_use or not (are_thetas and self._start.all()):
            self.thetas = {}
            self.lines = {f"share.{name}": p for name, p in by_class.items()}

    @property
    def meanings(self) -> dict[Expr, Expr]:
        """MIXNUM, and each test of it, in terms of the model's classes."""
        tests = {number: level(symbol(MIX), name) for number, name in enumerate(self.classes, 1)}
        meanings = {apply("eq", MIXNUM, number): test for number, test in tests.items()}
        return meanings | {MIXNUM: 1 + sum(((number - 1) * test for number, test in tests.items()), ZERO)}

    def at(self, theta: NDArray) -> NDArray:
        """(individuals, classes): the probabilities at these values of THETA."""
        program = self._program

        def value(leaf: Expr) -> Any:
            column = program.column(leaf)
            return theta[leaf.value.place[0]] if column is None else column[program.begins]

        return np.transpose([np.broadcast_to(evaluate(p, value), program.begins.sum()) for p in self._probabilities])

    def mixture(self, values: ModelValues) -> dict[str, Any]:
        """The model's argument of that name. Any held values and bounds are added."""
        for k, name in self.thetas.items():
            theta = self._program.declarations.thetas[k]
            if theta.fixed or theta.low > 0 or theta.high < 1:
                values.add(name, theta.value, theta.fixed, (theta.low, theta.high))
        return dict(zip(self.classes, self.lines or self._start[0].tolist(), strict=True))
