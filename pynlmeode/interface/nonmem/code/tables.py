"""The code's variables on every record, at any values of THETA, ETA and EPS.

This takes the program as it was written, with none of the changes that suit it to a fit. The solver gives the amounts
and whatever is carried between records, and NumPy computes the rest.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from copy import copy

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pynlmeode.errors import DataWarning, warn
from pynlmeode.interface.nonmem.code.inheritance import inherit
from pynlmeode.interface.nonmem.code.items import model_items, read_as_recorded
from pynlmeode.interface.nonmem.code.leaves import Element, Refusal, Typical, element, elements, raise_refusals
from pynlmeode.interface.nonmem.code.naming import Names, named_equations
from pynlmeode.interface.nonmem.code.program import Program
from pynlmeode.interface.nonmem.code.residual import expansion
from pynlmeode.interface.nonmem.code.syntax import REDRAW_EPS, REDRAW_ETA
from pynlmeode.interface.nonmem.code.usage import Usage, influential_equations
from pynlmeode.interface.nonmem.declarations import Values
from pynlmeode.interface.nonmem.records import StreamError
from pynlmeode.likelihood.evaluator import Evaluator, Numerics
from pynlmeode.model.covariance import PdIdent
from pynlmeode.model.language.equations import TIME, Formula
from pynlmeode.model.language.expression import OPERATIONS, ZERO, Expr, constant, leaves, substitute, symbol, walk
from pynlmeode.model.language.formula import Terms
from pynlmeode.model.language.functions import ifelse
from pynlmeode.model.language.history import CARRIED, calls, eta_of, function_of
from pynlmeode.model.model import Model
from pynlmeode.problem.problem import Problem

SIMULATED = "simulated"  # the observation that a simulation gives: Y, or else what the code puts in DV

_COLUMN = "column "  # begins the name of a variable that stands for one
_SLOPE_IN_EPS = re.compile(r"H([1-9][0-9]{0,2})1")  # H11, H21, ...
_BY_INDIVIDUAL = ("ETA", "MIXNUM", "MIXEST")


class Table:
    """Some variables of a program, ready to be computed many times. They need the ``typical`` ones at ETA = 0."""

    def __init__(self, program: Program, names: Sequence[str]) -> None:
        self._names = list(names)
        self._individuals = program.dataset.individuals
        self._program = program = copy(program)
        program.variables = program.variables | {_COLUMN + name: _expression(program, name) for name in names}
        columns = [program.variables[_COLUMN + name] for name in names]
        roots = program.with_sources([*columns, *program.equations.values()])
        if calls(roots, CARRIED):
            wanted = [(column, np.ones(len(self._individuals), bool)) for column in columns]
            inherit(program, Usage(program, [*wanted, *influential_equations(program, columns)]), roots)
        columns = [self._computable(name, program.variables.pop(_COLUMN + name)) for name in names]
        self._columns = substitute(columns, program.as_after_event())
        self.typical = [leaf.value.name for leaf in leaves(self._columns) if isinstance(leaf.value, Typical)]
        self._solved = [
            leaf for leaf in leaves(self._columns) if leaf.value in program.states or function_of(leaf) == CARRIED
        ]
        self._evaluator = self._new_evaluator() if self._solved else None

    def _computable(self, name: str, column: Expr) -> Expr:
        """The column; or NaN if it needs what is refused. No simulation goes on without its observations."""
        program = self._program
        roots = program.with_sources([column])
        refusals = [leaf for leaf in leaves(roots) if isinstance(leaf.value, Refusal)]
        if refusals:
            usage = Usage(program, [(column, np.ones(len(self._individuals), bool))])
            refusals = [leaf for leaf in refusals if usage.records(leaf).any()]
        if name in (SIMULATED, REDRAW_ETA, REDRAW_EPS):
            raise_refusals(refusals)
        if refusals:
            message, line = refusals[0].value
            warn(f"Line {line}: {name} is not computed, and is NaN in the table. {message}", DataWarning)
            return constant(np.nan)
        return column

    def _new_evaluator(self) -> Evaluator:
        """That of a model in which each THETA is a plain parameter, and each ETA a bare effect."""
        program = self._program = copy(self._program)
        program.drop_output_unless_in(self._solved)
        read_as_recorded(program)
        roots = program.with_sources([*self._solved, *program.equations.values()])
        program.replace({leaf: ZERO for leaf in leaves(roots) if isinstance(leaf.value, Refusal)})  # none is needed
        if elements(roots, "EPS") or any(isinstance(leaf.value, Typical) for leaf in leaves(roots)):
            message = "To carry an EPS, or a value that is saved under COMACT, to a later record is not supported."
            raise StreamError(message, program.lines["Y"])
        self._parameters = elements(roots, "THETA", "OMEGA", "SIGMA", "IREP")
        self._effects = elements(roots, *_BY_INDIVIDUAL)
        meanings = {leaf: symbol(str(leaf.value)) for leaf in self._parameters}
        program.replace(meanings | {leaf: eta_of(str(leaf.value)) for leaf in self._effects})

        items = model_items(program)
        parameters = [str(leaf.value) for leaf in self._parameters]
        effects = dict.fromkeys((str(leaf.value) for leaf in self._effects), Terms())
        names = Names([*items.frame.columns, *program.states, *parameters])
        equations, outputs = named_equations(program, self._solved, parameters, names)
        model = Model(
            Formula(symbol("DV"), sum(outputs, ZERO)),
            equations,
            random=PdIdent(form=effects) if effects else None,
            groups=items.individual,
            start=dict.fromkeys(parameters),
            hold={"sigma": 1},
            columns=items.columns,
        )
        outputs = [model.system.resolve(output) for output in outputs]
        return Evaluator(
            Problem(model, items.frame, fitting=False, outputs=outputs, every_row=True), 0, Numerics(), False
        )

    def at(
        self, values: Values, eta: NDArray, eps: NDArray, classes: NDArray, replicate: int, typical: pd.DataFrame
    ) -> pd.DataFrame:
        """``eta`` and ``classes`` are by individual; ``eps`` and the ``typical`` values are by record."""
        given = {"THETA": values.theta, "OMEGA": values.omega, "SIGMA": values.sigma, "IREP": np.array(replicate)}
        given |= {"ETA": eta.T, "EPS": eps.T, "MIXNUM": classes + 1, "MIXEST": classes + 1}
        known = self._solution(given) | {symbol(Typical(name)): typical[name].to_numpy() for name in self.typical}
        return pd.DataFrame(self._computed(given, known), self._program.dataset.frame.index)

    def _computed(self, given: dict[str, NDArray], known: dict) -> dict[str, NDArray]:
        with np.errstate(all="ignore"):
            for node in walk(self._columns):
                if node.args:
                    known[node] = OPERATIONS[node.op](*(known[arg] for arg in node.args))
                elif isinstance(node.value, Element):
                    own = given[node.value.array][node.value.place]
                    known[node] = own[self._individuals] if node.value.array in _BY_INDIVIDUAL else own
                elif isinstance(node.value, Refusal):  # in a branch that no record takes
                    known[node] = np.float64(0)
                elif node not in known:
                    leaf = symbol("TIME") if node is TIME else node
                    known[node] = np.float64(node.value) if node.op == "const" else self._program.column(leaf)
        shape = self._individuals.shape
        return {
            name: np.broadcast_to(known[expr], shape).astype(float)
            for name, expr in zip(self._names, self._columns, strict=True)
        }

    def _solution(self, given: dict[str, NDArray]) -> dict:
        """The amounts and the carried values on each record. They are NaN from where the solver fails."""
        if self._evaluator is None:
            return {}
        problem = self._evaluator.problem
        theta = np.ones(problem.parameters.size)
        by_name = {str(leaf.value): given[leaf.value.array][leaf.value.place] for leaf in self._parameters}
        theta[: len(by_name)] = [by_name[c.name] for c in problem.parameters.free]
        eta = np.transpose([given[leaf.value.array][leaf.value.place] for leaf in self._effects])
        results = np.empty((len(self._individuals), len(self._solved)))
        results[problem.rows] = self._evaluator.evaluate(theta, eta if self._effects else 0.0)[:, :, 0]
        return dict(zip(self._solved, results.T, strict=True))


def _expression(program: Program, name: str) -> Expr:
    """A variable; or else Y's derivative in an EPS, or ``SIMULATED``."""
    variables = program.variables
    if name in variables:
        return variables[name]
    if name == SIMULATED:
        return ifelse(variables["F_FLAG"] + program.simulates_dv, variables.get("DV", variables["Y"]), variables["Y"])
    if slope := _SLOPE_IN_EPS.fullmatch(name):
        return expansion(program.variables["Y"], [element("EPS", int(slope[1]) - 1)])[1][0]
    if name in program.targets:  # a data item that only a simulation changes
        return symbol(program.dataset.synonyms.get(name, name))
    if name.endswith(")"):  # an element that is saved under COMACT, but not on this pass
        return ZERO
    raise KeyError(name)
