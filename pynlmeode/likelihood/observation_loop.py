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
from pynlmeode.backend.native.jit import Kernel, helper, inline
from pynlmeode.backend.native.lanes import IDLE, LANES
from pynlmeode.backend.native.structs import (
    Floats,
    Floats2,
    Ints,
    Rows,
    Struct,
    generated,
    read_lanes,
    rows,
    write_lanes,
)
from pynlmeode.model.language.expression import ZERO, Expr, dependents, leaves, symbol, walk

ENDLESS = 2**62  # more observations than any run has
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
    covariate_columns: Ints

    results: Floats  # entry k of run or output i is at offsets[k] + i * strides[k]
    offsets: Ints
    strides: Ints
    output_rows: Ints  # the row of ``outputs`` that holds entry k

    inputs: Rows
    outputs: Rows
    lane_run: Ints  # (lanes), as are the rest
    lane_output: Ints  # the row of ``jets`` that the lane is at
    lane_observation: Ints  # the same, counted within one copy of the subjects
    lane_previous: Ints  # the row of ``jets`` for the observation before


@Kernel
def run_loop(w: LoopMemory, count: int) -> int:
    """Evaluate the first ``count`` of ``runs``. A lane that finishes a run takes the next one."""
    taken = 0
    for lane in range(LANES):
        _rest(w, lane)
    while True:
        together = ENDLESS  # the observations until a lane finishes its run
        taken_before = taken
        for lane in range(LANES):
            while w.lane_run[lane] == IDLE and taken < count:
                _begin_run(w, lane, w.runs[taken])
                _end_run_if_done(w, lane)
                taken += 1
            if w.lane_run[lane] != IDLE:
                together = min(together, w.first_output[w.lane_run[lane] + 1] - w.lane_output[lane])
        if together == ENDLESS:
            return 0
        if taken > taken_before:
            _load_runs(w)
        for ahead in range(together):
            _load_observations(w, ahead)
            generated(w.function, w.inputs, w.inputs, w.inputs, w.outputs)
            for k in range(0 if w.summed else len(w.offsets)):
                place = w.offsets[k] + ahead * w.strides[k]
                write_lanes(w.results, w.lane_output, w.strides[k], place, w.outputs[w.output_rows[k]])
        for lane in range(LANES):
            if w.lane_run[lane] != IDLE:
                w.lane_output[lane] += together
                w.lane_observation[lane] += together
                _end_run_if_done(w, lane)


@inline
def _load(w: LoopMemory, first: int, source: Floats2, places: Ints, ahead: int, columns: Ints) -> int:
    """Copy these columns to the inputs from row ``first``, and give the row after them.

    Each lane reads the row of ``source`` that is so far ``ahead`` of its entry in ``places``.
    """
    for k in range(len(columns)):
        width = len(source[0])
        w.inputs[first + k] = read_lanes(source, places, width, ahead * width + columns[k])
    return first + len(columns)


@inline
def _load_runs(w: LoopMemory) -> None:
    """Load what is the same throughout a run, and compute what follows from that alone."""
    row = len(w.jet_columns) + len(w.previous_columns) + len(w.population_columns)
    row = _load(w, row, w.directions, w.lane_run, 0, w.direction_columns)
    _load(w, row, w.run_inputs, w.lane_run, 0, w.run_input_columns)
    if w.once_function:
        generated(w.once_function, w.inputs, w.inputs, w.inputs, w.inputs)


@inline
def _load_observations(w: LoopMemory, ahead: int) -> None:
    row = _load(w, 0, w.jets, w.lane_output, ahead, w.jet_columns)
    if len(w.previous_columns):
        for lane in range(LANES):
            observation = w.lane_observation[lane]
            if observation != IDLE:
                w.lane_previous[lane] = w.lane_output[lane] - observation + w.previous[observation + ahead]
        row = _load(w, row, w.jets, w.lane_previous, 0, w.previous_columns)
    row = _load(w, row, w.population_jets, w.lane_output, ahead, w.population_columns)
    row += len(w.direction_columns) + len(w.run_input_columns)
    _load(w, row, w.covariates, w.lane_observation, ahead, w.covariate_columns)


@inline
def _begin_run(w: LoopMemory, lane: int, run: int) -> None:
    w.lane_run[lane] = run
    w.lane_output[lane] = w.first_output[run]
    w.lane_observation[lane] = w.first_output[run] % max(len(w.covariates), 1)
    for k in range(len(w.outputs) if w.summed else 0):
        w.outputs[k, lane] = 0.0


@helper
def _end_run_if_done(w: LoopMemory, lane: int) -> None:
    run = w.lane_run[lane]
    if w.lane_output[lane] == w.first_output[run + 1]:
        for k in range(len(w.offsets) if w.summed else 0):
            w.results[w.offsets[k] + run * w.strides[k]] = w.outputs[w.output_rows[k], lane]
        _rest(w, lane)


@inline
def _rest(w: LoopMemory, lane: int) -> None:
    w.lane_run[lane] = w.lane_output[lane] = w.lane_observation[lane] = IDLE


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
            covariate_columns=np.arange(len(program.covariates)),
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
            run, output, observation, previous = np.zeros((4, LANES), np.int64)
            self._by_worker[worker] = self._shared.replace(
                runs=np.empty(len(self._shared.first_output) - 1, np.int64),
                inputs=rows(self._program.n_inputs),
                outputs=rows(self._program.n_outputs),
                lane_run=run,
                lane_output=output,
                lane_observation=observation,
                lane_previous=previous,
            )
        memory = self._by_worker[worker]
        memory.runs[: len(runs)] = runs
        run_loop(memory, len(runs))
