"""Evaluate expressions at every observation, eight runs at a time, and keep their values or each run's sum.

All work on single observations goes through this loop: residual variances, the deviance with its derivatives, and the
information. The formulas are expressions, compiled for this CPU, so the kernel here knows nothing of statistics.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from enum import Enum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pynlmeode.backend.codegen import OUT, Module, X
from pynlmeode.backend.native.jit import Kernel, helper
from pynlmeode.backend.native.lanes import LANES
from pynlmeode.backend.native.structs import Floats, Floats2, Ints, Rows, Struct, generated, rows
from pynlmeode.model.language.expression import ZERO, Expr, dependents, leaves, symbol, walk

IDLE = -1  # a lane that has no run
CHEAP = ("add", "sub", "mul", "neg")  # operations that cost no more than reading their result would


class Source(Enum):
    """The arrays that expressions can read. Any other symbol is a covariate, with one value for each observation."""

    JETS = "jets"  # the solver's results for this observation
    PREVIOUS_JETS = "previous jets"  # those for the observation before it, for Markov residuals
    POPULATION_JETS = "population jets"  # those for this observation at eta = 0
    DIRECTIONS = "directions"  # the run's directions
    RUN_INPUTS = "run inputs"  # further numbers for the run

    def column(self, index: int) -> Expr:
        """The symbol for one column of this array."""
        return symbol((self, index))


BY_RUN = (Source.DIRECTIONS, Source.RUN_INPUTS)


class Result(NamedTuple):
    """One array that a program fills: its shape for one run or observation, and the expression at each flat place."""

    shape: tuple[int, ...]
    expressions: Mapping[int, Expr]


class Program:
    """Compiled code for some ``results``. If ``summed``, it adds them up over a run's observations."""

    def __init__(self, results: Mapping[str, Result], summed: bool = True) -> None:
        self.summed = summed
        self.shapes = {name: result.shape for name, result in results.items()}
        # An expression that occurs twice, as in a symmetric matrix, is computed once.
        row_of: dict[Expr, int] = {}
        self.entries: dict[str, NDArray] = {}  # for each result: the flat places, and their rows in the code's output
        for name, result in results.items():
            nonzero = {place: expr for place, expr in result.expressions.items() if expr is not ZERO}
            output_rows = [row_of.setdefault(expr, len(row_of)) for expr in nonzero.values()]
            self.entries[name] = np.array([list(nonzero), output_rows], np.int64)
        self.n_outputs = len(row_of)

        self.columns: dict[Source, list[int]] = {source: [] for source in Source}
        self.covariates: list[Expr] = []
        for leaf in leaves(row_of):
            if type(leaf.value) is tuple and isinstance(leaf.value[0], Source):
                self.columns[leaf.value[0]].append(leaf.value[1])
            else:
                self.covariates.append(leaf)
        inputs = [source.column(index) for source in Source for index in self.columns[source]] + self.covariates
        places = {leaf: (X, row) for row, leaf in enumerate(inputs)}

        # What is the same throughout a run, such as exp(log CL), is computed as it begins, and kept after the inputs.
        of_run = {source.column(index) for source in BY_RUN for index in self.columns[source]}
        varying = dependents(row_of, set(inputs) - of_run)

        def is_kept(node: Expr) -> bool:
            return bool(node.args) and node.op not in CHEAP and node not in varying

        kept = filter(is_kept, walk(row_of, lambda node: node in places or is_kept(node)))
        once = dict(enumerate(kept, start=len(inputs)))
        self.n_inputs = len(inputs) + len(once)
        functions = {"once": (once, dict(places))} if once else {}
        places |= {expr: (X, row) for row, expr in once.items()}

        outputs = {}
        for expr, row in row_of.items():
            total_so_far = symbol(("total", row))
            places[total_so_far] = (OUT, row)
            outputs[row] = total_so_far + expr if summed else expr
        self.module = Module(functions | {"terms": (outputs, places)})


class LoopMemory(Struct):
    """One thread's view of a loop. The inputs are laid out in the order of ``Source``, and then the covariates."""

    function: int
    once_function: int  # for when a run begins; or 0
    summed: int
    runs: Ints  # those to evaluate
    first_output: Ints  # (runs + 1)

    jets: Floats2  # (outputs, columns)
    jet_columns: Ints
    previous: Ints  # (observations): the one before
    previous_columns: Ints
    population_jets: Floats2
    population_columns: Ints
    directions: Floats2  # (runs, directions)
    direction_columns: Ints
    run_inputs: Floats2  # (runs, columns)
    run_input_columns: Ints
    covariates: Floats2  # (observations, covariates); all copies of the subjects share them

    results: Floats  # entry k of run or output i is at offsets[k] + i * strides[k]
    offsets: Ints
    strides: Ints
    output_rows: Ints  # the row of ``outputs`` that holds entry k

    inputs: Rows
    outputs: Rows
    lane_run: Ints  # (lanes), as are the next two
    lane_output: Ints  # the row of ``jets`` that the lane is at
    lane_observation: Ints  # the same, counted within one copy of the subjects


@Kernel
def run_loop(w: LoopMemory, count: int) -> int:
    """Evaluate the first ``count`` of ``runs``. A lane that finishes a run takes the next one."""
    taken = 0
    for lane in range(LANES):
        w.lane_run[lane] = IDLE
    while True:
        busy = False
        taken_before = taken
        for lane in range(LANES):
            while w.lane_run[lane] == IDLE and taken < count:
                _begin_run(w, lane, w.runs[taken])
                _end_run_if_done(w, lane)
                taken += 1
            if w.lane_run[lane] != IDLE:
                _load_observation(w, lane)
                busy = True
        if not busy:
            return 0
        if w.once_function and taken > taken_before:
            generated(w.once_function, w.inputs, w.inputs, w.inputs, w.inputs)
        generated(w.function, w.inputs, w.inputs, w.inputs, w.outputs)
        for lane in range(LANES):
            if w.lane_run[lane] != IDLE:
                if not w.summed:
                    _store(w, lane, w.lane_output[lane])
                w.lane_output[lane] += 1
                w.lane_observation[lane] += 1
                _end_run_if_done(w, lane)


@helper
def _load(w: LoopMemory, lane: int, first: int, values: Floats, columns: Ints) -> int:
    """Copy these columns of ``values`` to the inputs from row ``first``. Give the row after them."""
    for k in range(len(columns)):
        w.inputs[first + k, lane] = values[columns[k]]
    return first + len(columns)


@helper
def _begin_run(w: LoopMemory, lane: int, run: int) -> None:
    w.lane_run[lane] = run
    w.lane_output[lane] = w.first_output[run]
    w.lane_observation[lane] = w.first_output[run] % max(len(w.covariates), 1)
    row = len(w.jet_columns) + len(w.previous_columns) + len(w.population_columns)
    row = _load(w, lane, row, w.directions[run], w.direction_columns)
    if len(w.run_input_columns):
        _load(w, lane, row, w.run_inputs[run], w.run_input_columns)
    for k in range(len(w.outputs)):
        w.outputs[k, lane] = 0.0


@helper
def _load_observation(w: LoopMemory, lane: int) -> None:
    output = w.lane_output[lane]
    observation = w.lane_observation[lane]
    row = _load(w, lane, 0, w.jets[output], w.jet_columns)
    if len(w.previous_columns):
        output_before = output - observation + w.previous[observation]
        row = _load(w, lane, row, w.jets[output_before], w.previous_columns)
    if len(w.population_columns):
        row = _load(w, lane, row, w.population_jets[output], w.population_columns)
    row += len(w.direction_columns) + len(w.run_input_columns)
    covariates = w.covariates[observation]
    for k in range(len(covariates)):
        w.inputs[row + k, lane] = covariates[k]


@helper
def _end_run_if_done(w: LoopMemory, lane: int) -> None:
    run = w.lane_run[lane]
    if w.lane_output[lane] == w.first_output[run + 1]:
        if w.summed:
            _store(w, lane, run)
        w.lane_run[lane] = IDLE


@helper
def _store(w: LoopMemory, lane: int, index: int) -> None:
    for k in range(len(w.offsets)):
        w.results[w.offsets[k] + index * w.strides[k]] = w.outputs[w.output_rows[k], lane]


class ObservationLoop:
    """A program bound to its arrays. ``results[name]`` has a first axis of runs, or of outputs if it is not summed.

    ``covariate`` gives a covariate's value at each of the ``n_observations``. ``arrays`` are the fields of
    ``LoopMemory`` that the program reads. ``into`` is a flat array to hold the results, if not a new one.
    """

    def __init__(
        self,
        program: Program,
        covariate: Callable[[Expr], NDArray],
        n_observations: int,
        into: NDArray | None = None,
        **arrays: Any,
    ) -> None:
        self._program = program
        first_output = arrays["first_output"]
        length = len(first_output) - 1 if program.summed else int(first_output[-1])
        sizes = [math.prod(shape) for shape in program.shapes.values()]
        memory = np.zeros(length * sum(sizes)) if into is None else into

        self.results: dict[str, NDArray] = {}
        offsets, strides, output_rows = [], [], []
        begin = 0
        for (name, shape), size in zip(program.shapes.items(), sizes, strict=True):
            self.results[name] = memory[begin : begin + length * size].reshape(length, *shape)
            places, own_rows = program.entries[name]
            offsets.append(begin + places)
            strides.append(np.full(len(places), size))
            output_rows.append(own_rows)
            begin += length * size

        covariates = np.empty((n_observations, len(program.covariates)))
        for k, leaf in enumerate(program.covariates):
            covariates[:, k] = covariate(leaf)

        self._shared = LoopMemory(
            function=program.module.addresses["terms"],
            once_function=program.module.addresses.get("once", 0),
            summed=program.summed,
            jet_columns=program.columns[Source.JETS],
            previous_columns=program.columns[Source.PREVIOUS_JETS],
            population_columns=program.columns[Source.POPULATION_JETS],
            direction_columns=program.columns[Source.DIRECTIONS],
            run_input_columns=program.columns[Source.RUN_INPUTS],
            covariates=covariates,
            results=memory,
            offsets=np.concatenate(offsets),
            strides=np.concatenate(strides),
            output_rows=np.concatenate(output_rows),
            **arrays,
        )
        self._by_worker: dict[int, LoopMemory] = {}

    def run(self, worker: int, runs: NDArray) -> None:
        """Fill in the results of these runs, on the thread with this number."""
        if worker not in self._by_worker:
            self._by_worker[worker] = self._shared.replace(
                runs=np.empty(len(self._shared.first_output) - 1, np.int64),
                inputs=rows(self._program.n_inputs),
                outputs=rows(self._program.n_outputs),
                lane_run=np.zeros(LANES, np.int64),
                lane_output=np.zeros(LANES, np.int64),
                lane_observation=np.zeros(LANES, np.int64),
            )
        memory = self._by_worker[worker]
        memory.runs[: len(runs)] = runs
        run_loop(memory, len(runs))
