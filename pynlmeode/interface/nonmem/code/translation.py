"""``translate``: a problem's code, parameters and data as a ``Model``, with the way back to NONMEM's terms."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pynlmeode.data.columns import ROLES
from pynlmeode.errors import ModelError
from pynlmeode.interface.nonmem.code.censoring import CENSORED, RESPONSE, as_censored
from pynlmeode.interface.nonmem.code.differences import long_lag_note, lost_derivatives, steady_lags
from pynlmeode.interface.nonmem.code.effects import Effects
from pynlmeode.interface.nonmem.code.inheritance import inherit
from pynlmeode.interface.nonmem.code.items import model_items, read_as_recorded
from pynlmeode.interface.nonmem.code.leaves import Refusal, element, elements, raise_refusals, refused
from pynlmeode.interface.nonmem.code.naming import Names, named_equations
from pynlmeode.interface.nonmem.code.pairing import Pair, find_pair
from pynlmeode.interface.nonmem.code.program import Program
from pynlmeode.interface.nonmem.code.reserved import (
    AT_MODES,
    AT_ZERO,
    ESTIMATING,
    FITTING,
    LIKELIHOOD,
    PREDICTION,
    SIMULATING,
)
from pynlmeode.interface.nonmem.code.residual import FLAGS, Residual, observation_flags
from pynlmeode.interface.nonmem.code.shares import Shares
from pynlmeode.interface.nonmem.code.tables import Table
from pynlmeode.interface.nonmem.code.usage import Usage, influential_equations
from pynlmeode.interface.nonmem.code.values import ModelValues, covariance_matrix
from pynlmeode.interface.nonmem.code.variables import MOST_ITERATIONS, TURNS
from pynlmeode.interface.nonmem.data import DataSet
from pynlmeode.interface.nonmem.declarations import Declarations, Matrix, Values
from pynlmeode.interface.nonmem.records import Stream, StreamError
from pynlmeode.interface.nonmem.steps import read_steps
from pynlmeode.model.language.equations import TIME, Equations, Statement
from pynlmeode.model.language.expression import (
    ZERO,
    Expr,
    constant,
    dependents,
    leaves,
    nodes_of_kinds,
    substitute,
    symbol,
)
from pynlmeode.model.language.formula import Terms
from pynlmeode.model.language.history import CARRIED, calls, eta_of
from pynlmeode.model.model import Model
from pynlmeode.problem.problem import Problem
from pynlmeode.results.fit import Fit

IS_LIKELIHOOD = "f_flag"  # the column that is added if only some observations have a likelihood for Y
FIRST_TURNS = 16  # of a simulation's loop whose end depends on what is drawn


def translate(
    stream: Stream, declarations: Declarations, dataset: DataSet, likelihood: str | None = None
) -> Translation:
    """The problem as a model. ``likelihood`` is ``"LIKELIHOOD"`` or ``"-2LL"`` if ``$ESTIMATION`` has that option."""
    return Translation(stream, declarations, dataset, likelihood)


class Translation:
    """A control stream's model, and how NONMEM's parameters are named in it. Places are counted from 0.

    model, data: what to fit. The data has the data set's rows, and perhaps more columns.
    is_censored: whether the code's M3 method has become censored data.
    variance_depends_on_eta: whether INTERACTION makes any difference.
    notes: sentences on where the results will knowingly differ from NONMEM's.
    thetas, etas: the name of each one's parameter or effect; None if the likelihood does not have it.
    omegas, sigmas: by row and column of the lower triangle, the name of that SD or correlation.
    """

    def __init__(self, stream: Stream, declarations: Declarations, dataset: DataSet, likelihood: str | None) -> None:
        self._stream = stream
        self._declarations = declarations
        self._dataset = dataset
        self._likelihood = likelihood
        self._programs: dict[tuple[int, int], Program] = {}  # these two are for tables, by ICALL and COMACT
        self._tables: dict[tuple[int, int, tuple[str, ...]], Table] = {}
        self._replicate = 1
        self._turns = FIRST_TURNS

        self._program = program = self._new_program(ESTIMATING, FITTING)
        self.replaced = program.abbreviations.replaced
        self.notes = program.notes
        own = [name for name in program.variables if name[0].isupper() and name != "EXIT"]
        self.variables = list(dict.fromkeys([*own, *program.targets]))
        frame = dataset.frame
        self._observed = frame["MDV"].to_numpy() == 0 if "MDV" in frame else np.ones(len(frame), bool)
        self._results = {"Y": self._observed, "EXIT": self._observed}  # the variables needed, with their records

        # With no EPS and no likelihood, the data is one subject's, and the ETAs are its residual errors.
        self._is_one_subject = not declarations.sigma.size and program.variables["F_FLAG"] is ZERO
        omega, sigma = declarations.omega, declarations.sigma
        if self._is_one_subject:
            self._make_etas_residual(program)
            places = [leaf.value.place for leaf in elements(self._roots(), "OMEGA")]
            program.replace({element("OMEGA", *place): element("SIGMA", *place) for place in places})
            omega, sigma = Matrix(), omega
        self._simplify(omega, sigma)
        self._build(omega, sigma)

    def _new_program(self, icall: int, comact: int) -> Program:
        turns = self._turns if icall == SIMULATING else TURNS
        program = Program(self._stream, self._declarations, self._dataset, icall, comact, self._replicate, turns)
        if self._likelihood:
            program.variables["F_FLAG"] = constant(FLAGS[self._likelihood])
        elif program.simulates_dv and not self._declarations.sigma.size:
            program.variables["F_FLAG"] = constant(LIKELIHOOD)
        return program

    def _make_etas_residual(self, program: Program) -> None:
        program.replace({element("ETA", k): element("EPS", k) for k in range(self._declarations.omega.size)})

    @property
    def has_likelihood(self) -> bool:
        """Whether Y is a likelihood for any observation."""
        return self.is_censored or not all(endpoint.is_normal for endpoint in self.model.endpoints)

    def can_simulate(self) -> bool:
        """Whether Y is a prediction, or the code sets DV or gives another Y in a simulation."""
        if not self.has_likelihood or "DV" in self.variables:
            return True
        simulated, fitted = (self._new_program(icall, FITTING).variables["Y"] for icall in (SIMULATING, ESTIMATING))
        return simulated is not fitted

    def _roots(self) -> list[Expr]:
        """All that the model computes."""
        program = self._program
        return program.with_sources([*(program.variables[name] for name in self._results), *program.equations.values()])

    def _usage(self, equations: Sequence[tuple[Expr, NDArray]] | None = None) -> Usage:
        """What the results need; and these equations on their records, or else all on every record."""
        program = self._program
        everywhere = np.ones(len(self._observed), bool)
        results = [(program.variables[name], records) for name, records in self._results.items()]
        if equations is None:
            equations = [(expr, everywhere) for expr in program.equations.values()]
        return Usage(program, [*results, *equations])

    def _influence(self) -> Usage:
        """What the likelihood needs."""
        program = self._program
        return self._usage(influential_equations(program, [program.variables[name] for name in self._results]))

    def _simplify(self, omega: Matrix, sigma: Matrix) -> None:
        """Take out what is zero, and what is never needed on this data. Then nothing that is refused may be left."""
        program = self._program
        meanings = {element("MIXEST"): refused("MIXEST can be used only in tables.", self._stream.line)}
        for array, matrix in (("ETA", omega), ("EPS", sigma)):
            meanings |= {element(array, int(k)): ZERO for k in np.flatnonzero(np.diag(matrix.values) == 0)}
        for leaf in elements(self._roots(), "OMEGA"):
            block = next(block for block in reversed(omega.blocks) if block.first <= leaf.value.place[0])
            if block.fixed or not omega.values[leaf.value.place]:
                meanings[leaf] = constant(omega.values[leaf.value.place])
        program.replace(meanings)
        if not self._observed.any():  # a design to simulate
            self._results = dict.fromkeys(self._results, ~self._observed)
        if "F" in program.variables:
            program.reduce_prediction(self._usage().records(program.variables["F"]))
        program.drop_output_unless_in([program.variables[name] for name in self._results])

        if calls(self._roots(), CARRIED):
            self.notes += inherit(program, self._influence(), self._roots())
        usage = self._usage()
        roots = self._roots()
        never_read = [call for call in calls(roots, CARRIED) if not usage.is_handed_on(call)]
        never_read += [
            leaf for leaf in leaves(roots) if isinstance(leaf.value, Refusal) and not usage.records(leaf).any()
        ]
        program.replace(dict.fromkeys(never_read, ZERO))
        raise_refusals(self._roots())
        read_as_recorded(program)

    def _build(self, omega: Matrix, sigma: Matrix) -> None:
        program = self._program
        flags = observation_flags(program, self._observed)
        # Without INTERACTION, M3's likelihood would have another variance than the measurements have.
        interacts = all(step.interaction for step in read_steps(self._stream, []))
        self.is_censored = interacts and as_censored(program, self._usage(), flags, self._observed, sigma)
        flags = observation_flags(program, self._observed) if self.is_censored else flags
        is_one_formula = len(np.unique(flags != PREDICTION)) == 1
        items = model_items(program, is_one_formula and symbol("CMT") in leaves([program.variables["Y"]]))
        read = [name for name in items.frame.columns if name not in self._unread_items()]
        values = ModelValues(Names([*read, *program.states]))

        self._residual = residual = Residual(program, self._usage(), flags, self._observed, sigma, values)
        self._results = residual.results
        program.replace({leaf: residual.covariance(*leaf.value.place) for leaf in elements(self._roots(), "SIGMA")})
        if elements(self._roots(), "EPS"):
            raise StreamError("An EPS in $PK, or carried to a later record, is not supported.", program.lines["Y"])

        self._shares = None
        if program.shares:
            line = self._stream.all("MIX")[0].line
            if self._stream.all("LEVEL"):
                raise StreamError("$MIX with $LEVEL is not supported.", line)
            self._shares = Shares(program, self._roots(), line)
            program.replace(self._shares.meanings)
            program.variables |= self._shares.lines
            self._results = self._results | dict.fromkeys(self._shares.lines, program.begins)

        usage = self._influence()
        self.variance_depends_on_eta = residual.depends_on_eta()
        self._effects = effects = Effects(program, usage, omega, items, self._stream.all("LEVEL"), values)
        self.thetas: list[str | None] = [residual.thetas.get(k) for k in range(len(self._declarations.thetas))]
        random = effects.structures(self._add_parameters(usage, omega, values), values)
        self.etas = [effects.names.get(k) for k in range(self._declarations.omega.size)]
        self.omegas, self.sigmas = (residual.sigmas, {}) if self._is_one_subject else (effects.omegas, residual.sigmas)
        mixture = self._shares.mixture(values) if self._shares else None
        for k, name in self._shares.thetas.items() if self._shares else ():
            self.thetas[k] = self.thetas[k] or name

        in_order = dict.fromkeys([*(name for name in self.thetas if name in values.parameters), *values.parameters])
        results = [program.variables[name] for name in self._results]
        equations, named = named_equations(program, results, in_order, values.names)
        by_name = dict(zip(self._results, named, strict=True))
        formulas = residual.formulas(symbol(RESPONSE if self.is_censored else "DV"), by_name)
        shares = [Statement("name", name, by_name[name]) for name in self._shares.lines] if self._shares else []
        equations = Equations((*equations.statements, *shares), equations.parameters)
        self.data = (
            effects.frame if is_one_formula else effects.frame.assign(**{IS_LIKELIHOOD: 1 * (flags != PREDICTION)})
        )
        is_nested = effects.grouping[:1] not in ([], [items.individual])
        roles = {"ID": items.individual} if is_nested else {}
        roles |= {"CENS": CENSORED, "DV": RESPONSE} if self.is_censored else {}
        self.model = Model(
            formulas.popitem()[1] if is_one_formula else formulas,
            equations,
            fixed={name: Terms() for name in in_order},
            random=(random if len(random) > 1 else next(iter(random.values()), None)),
            groups=effects.grouping or items.individual,
            error=residual.error or "additive",
            endpoint=None if is_one_formula else IS_LIKELIHOOD,
            columns=items.columns | roles,
            mixture=mixture,
            **values.arguments(),
        )
        self._refuse_what_cannot_be_solved()
        if random:
            self.notes += lost_derivatives(program)

    def _refuse_what_cannot_be_solved(self) -> None:
        """Name the line, if a carried value, the time or a rounding stands where a model cannot have it."""
        program = self._program
        suspects = calls(program.equations.values(), CARRIED)
        if program.events and program.events.is_steady_state() is not ZERO:
            suspects += {TIME}.intersection(leaves(program.equations.values()))
        suspects += nodes_of_kinds(tuple(program.equations.values()), "floor")
        if suspects and not self.model.mixture:
            try:
                Problem(self.model, self.data, fitting=False).compile(0, "auto")
            except ModelError as error:
                reading = dependents(program.equations.values(), suspects) & program.assignments.keys()
                lines = [program.assignments[value][1] for value in reading]
                raise StreamError(str(error), min(lines, default=self._stream.all("PK")[0].line)) from None

    def _unread_items(self) -> set[str]:
        """The data items whose names are free for parameters."""
        program = self._program
        read = {leaf.value[-1] if isinstance(leaf.value, tuple) else leaf.value for leaf in leaves(self._roots())}
        return set(program.dataset.frame.columns) - read - set(ROLES)

    def _add_parameters(self, usage: Usage, omega: Matrix, values: ModelValues) -> dict[int, str]:
        """Put the model's parameters and effects in place of the THETAs and ETAs. Give each ETA's effect."""
        program = self._program
        thetas = self._declarations.thetas

        def label_of(k: int, pair: Pair | None) -> str | None:
            """A variable keeps its name: the THETA labelled CL is POP_CL if CL has more in it, such as a covariate."""
            label = thetas[k].label
            if label is None and pair:
                return pair.name_in(program)
            if label is None or label not in program.variables:
                return label
            theta, parameter = element("THETA", k), symbol(label)
            meaning = {pair.quantity: pair.meaning(parameter)} if pair else {theta: parameter}
            (variable,) = substitute([program.variables[label]], meaning)
            is_absorbed = theta in leaves([variable])  # as TVCL is, in CL = TVCL * EXP(ETA(1))
            return label if variable is parameter or is_absorbed else f"POP_{label}"

        def add(k: int, is_logged: bool, pair: Pair | None = None) -> Expr:
            theta = thetas[k]
            is_held = theta.fixed or not usage.records(element("THETA", k)).any()
            wanted = [label_of(k, pair), f"THETA{k + 1}"]
            transform = "log" if is_logged else "identity"
            self.thetas[k] = values.add_parameter(wanted, theta.value, is_held, transform, (theta.low, theta.high))
            return symbol(self.thetas[k])

        levels = self._effects.levels
        effects: dict[int, str] = {}
        for eta in sorted(levels, key=lambda k: levels[k] != self._effects.individual):
            if eta not in effects and (pair := find_pair(program, self._roots(), eta, levels, thetas, usage)):
                parameter = add(pair.theta, pair.is_logged, pair)
                program.replace({pair.quantity: pair.meaning(parameter)})
                effects |= dict.fromkeys(pair.etas, parameter.value)

        meanings = {}
        for leaf in elements(self._roots(), "THETA"):
            theta = thetas[leaf.value.place[0]]
            meanings[leaf] = add(leaf.value.place[0], theta.low >= 0 and theta.value > 0 and not theta.fixed)
        for eta in sorted(levels.keys() - effects.keys()):
            label = omega.labels[eta]
            effects[eta] = values.names.new(None if label in program.variables else label, f"ETA{eta + 1}")
            meanings[element("ETA", eta)] = eta_of(effects[eta])
        program.replace(meanings)
        return effects

    # Back to NONMEM's terms

    def nonmem_values(self, values: Mapping[str, float]) -> Values:
        """THETA, OMEGA and SIGMA, from the model's parameters by name. What it lacks stays as declared."""
        declared = self._declarations.values
        theta = np.array(
            [values[name] if name else value for name, value in zip(self.thetas, declared.theta, strict=True)]
        )
        for k in self._residual.thetas:
            theta[k] = math.copysign(theta[k], declared.theta[k])
        return Values(
            theta,
            covariance_matrix(declared.omega, self.omegas, values),
            covariance_matrix(declared.sigma, self.sigmas, values),
        )

    def modes(self, fit: Fit) -> tuple[NDArray, NDArray]:
        """Each individual's ETAs, as (individuals, ETAs), and their covariances, as (individuals, ETAs, ETAs)."""
        omega = self.nonmem_values(fit.estimates["estimate"].to_dict()).omega
        if self._is_one_subject:
            n_individuals = self._dataset.individuals[-1] + 1
            return np.zeros((n_individuals, len(omega))), np.zeros((n_individuals, *omega.shape))
        return self._effects.modes(fit, omega)

    def shares(self, values: Values) -> NDArray | None:
        """Each individual's probability of each class of $MIX; None without that record."""
        return self._shares.at(values.theta) if self._shares else None

    def long_lags(self, values: Values, eta: NDArray | None = None) -> tuple[NDArray, list[str]]:
        """Marks the individuals that have a steady-state dose with a lag beyond its II; and gives notes on them."""
        found = np.zeros(len(self._dataset.ids), bool)
        notes = []
        for name, limit in steady_lags(self._program).items():
            individuals = np.unique(self._dataset.individuals[self.table([name], values, eta)[name] > limit])
            if len(individuals):
                found[individuals] = True
                notes.append(long_lag_note(name, self._program.lines[name], self._dataset.ids[individuals]))
        return found, notes

    @property
    def has_steady_lags(self) -> bool:
        return bool(steady_lags(self._program))

    def table(
        self,
        names: Sequence[str],
        values: Values,
        eta: NDArray | None = None,
        eps: NDArray | None = None,
        classes: NDArray | None = None,
        simulating: bool = False,
        replicate: int = 1,
    ) -> pd.DataFrame:
        """These variables on every record. H11, H21, ... are Y's derivatives in the EPSs.

        ``SIMULATED`` is the observation that a simulation gives. What cannot be computed is NaN, with a warning.
        ``eta`` is (individuals, ETAs), ``eps`` is (records, EPSs), and ``classes`` counts from 0; None gives zeros.
        ``simulating`` sets ICALL to 4, and IREP to ``replicate``. For one subject's data, ``eps`` stands for the ETAs.
        """
        icall = SIMULATING if simulating else ESTIMATING
        if simulating and replicate != self._replicate:
            self._replicate = replicate
            if any(program.n_draws for program in self._programs.values()):
                self._programs, self._tables = {}, {}
        individuals = self._dataset.individuals
        eta = np.zeros((individuals[-1] + 1, len(values.omega))) if eta is None else eta
        eps = np.zeros((len(individuals), max(len(values.sigma), len(values.omega)))) if eps is None else eps
        classes = np.zeros(len(eta), np.int64) if classes is None else np.asarray(classes)
        table = self._table(icall, AT_MODES, names)
        typical = pd.DataFrame()
        if table.typical:
            typical = self._table(icall, AT_ZERO, table.typical).at(values, 0 * eta, eps, classes, replicate, typical)
        return table.at(values, eta, eps, classes, replicate, typical)

    def lengthen_loops(self) -> bool:
        """Give a simulation's loops more turns. Say whether any was cut short, and can have them."""
        if self._turns == MOST_ITERATIONS or not self._programs[SIMULATING, AT_MODES].is_cut_short:
            return False
        self._turns = min(2 * self._turns, MOST_ITERATIONS)
        self._programs, self._tables = {}, {}
        return True

    def _table(self, icall: int, comact: int, names: Sequence[str]) -> Table:
        if (icall, comact) not in self._programs:
            program = self._programs[icall, comact] = self._new_program(icall, comact)
            if self._is_one_subject:
                self._make_etas_residual(program)
        key = icall, comact, tuple(names)
        if key not in self._tables:
            self._tables[key] = Table(self._programs[icall, comact], names)
        return self._tables[key]
