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
    Ints2,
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

# The columns of Listing.entries: an entry's row in the code's output; the size of the results before its own, and of
# its own, for one run or observation; and its flat place there.
OUTPUT_ROW, SIZE_BEFORE, SIZE, PLACE = range(4)

# The rows of LoopMemory.lanes.
RUN = 0
OUTPUT = 1  # the row of ``jets`` that the lane is at
OBSERVATION = 2  # the same, counted within one copy of the subjects
PREVIOUS = 3  # the row of ``jets`` for the observation before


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


class Listing(Struct):
    """A program as the kernel reads it. The inputs are laid out in the order of ``Source``, and then the covariates."""

    function: int
    once_function: int  # for when a run begins; or 0
    summed: int
    jet_columns: Ints
    previous_columns: Ints
    population_columns: Ints
    direction_columns: Ints
    run_input_columns: Ints
    covariate_columns: Ints
    entries: Ints2  # (numbers in the results that are not zero, 4)


class Program:
    """Compiled code for some ``results``. If ``summed``, it adds them up over a run's observations."""

    def __init__(self, results: Mapping[str, Result], summed: bool = True) -> None:
        self.summed = summed
        self.shapes = {name: result.shape for name, result in results.items()}
        # An expression that occurs twice, as in a symmetric matrix, is computed once.
        row_of: dict[Expr, int] = {}
        entries = []  # see ``Listing.entries``
        self.size = 0  # of all the results of one run or observation
        for result in results.values():
            size = math.prod(result.shape)
            for place, expr in result.expressions.items():
                if expr is not ZERO:
                    entries.append((row_of.setdefault(expr, len(row_of)), self.size, size, place))
            self.size += size
        self.n_outputs = len(row_of)

        columns: dict[Source, list[int]] = {source: [] for source in Source}
        self.covariates: list[Expr] = []
        for leaf in leaves(row_of):
            if type(leaf.value) is tuple and isinstance(leaf.value[0], Source):
                columns[leaf.value[0]].append(leaf.value[1])
            else:
                self.covariates.append(leaf)
        inputs = [source.column(index) for source in Source for index in columns[source]] + self.covariates
        places = {leaf: (X, row) for row, leaf in enumerate(inputs)}

        # What is the same throughout a run, such as exp(log CL), is computed as it begins, and kept after the inputs.
        of_run = {source.column(index) for source in BY_RUN for index in columns[source]}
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
        self.listing = Listing(
            function=self.module.addresses["terms"],
            once_function=self.module.addresses.get("once", 0),
            summed=summed,
            jet_columns=columns[Source.JETS],
            previous_columns=columns[Source.PREVIOUS_JETS],
            population_columns=columns[Source.POPULATION_JETS],
            direction_columns=columns[Source.DIRECTIONS],
            run_input_columns=columns[Source.RUN_INPUTS],
            covariate_columns=range(len(self.covariates)),
            entries=np.reshape(entries, (-1, 4)),
        )


class LoopMemory(Struct):
    """One thread's view of a loop."""

    code: Listing
    runs: Ints  # those to evaluate
    first_output: Ints  # (runs + 1)

    jets: Floats2  # (outputs, columns)
    previous: Ints  # (observations): the one before
    population_jets: Floats2
    directions: Floats2  # (runs, directions)
    run_inputs: Floats2  # (runs, columns)
    covariates: Floats2  # (observations, covariates); all copies of the subjects share them

    results: Floats  # one result after another, each for all the runs or outputs
    length: int  # the number of those

    inputs: Rows
    outputs: Rows
    lanes: Ints2  # (4, lanes)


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
            while w.lanes[RUN, lane] == IDLE and taken < count:
                _begin_run(w, lane, w.runs[taken])
                _end_run_if_done(w, lane)
                taken += 1
            if w.lanes[RUN, lane] != IDLE:
                together = min(together, w.first_output[w.lanes[RUN, lane] + 1] - w.lanes[OUTPUT, lane])
        if together == ENDLESS:
            return 0
        if taken > taken_before:
            _load_runs(w)
        for ahead in range(together):
            _load_observations(w, ahead)
            generated(w.code.function, w.inputs, w.inputs, w.inputs, w.outputs)
            for k in range(0 if w.code.summed else len(w.code.entries)):
                entry = w.code.entries[k]
                values = w.outputs[entry[OUTPUT_ROW]]
                write_lanes(w.results, w.lanes[OUTPUT], entry[SIZE], _place(w, entry, ahead), values)
        for lane in range(LANES):
            if w.lanes[RUN, lane] != IDLE:
                w.lanes[OUTPUT, lane] += together
                w.lanes[OBSERVATION, lane] += together
                _end_run_if_done(w, lane)


@inline
def _place(w: LoopMemory, entry: Ints, i: int) -> int:
    """Where in the results this entry of run or output i is."""
    return w.length * entry[SIZE_BEFORE] + i * entry[SIZE] + entry[PLACE]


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
    row = len(w.code.jet_columns) + len(w.code.previous_columns) + len(w.code.population_columns)
    row = _load(w, row, w.directions, w.lanes[RUN], 0, w.code.direction_columns)
    _load(w, row, w.run_inputs, w.lanes[RUN], 0, w.code.run_input_columns)
    if w.code.once_function:
        generated(w.code.once_function, w.inputs, w.inputs, w.inputs, w.inputs)


@inline
def _load_observations(w: LoopMemory, ahead: int) -> None:
    row = _load(w, 0, w.jets, w.lanes[OUTPUT], ahead, w.code.jet_columns)
    if len(w.code.previous_columns):
        for lane in range(LANES):
            observation = w.lanes[OBSERVATION, lane]
            if observation != IDLE:
                w.lanes[PREVIOUS, lane] = w.lanes[OUTPUT, lane] - observation + w.previous[observation + ahead]
        row = _load(w, row, w.jets, w.lanes[PREVIOUS], 0, w.code.previous_columns)
    row = _load(w, row, w.population_jets, w.lanes[OUTPUT], ahead, w.code.population_columns)
    row += len(w.code.direction_columns) + len(w.code.run_input_columns)
    _load(w, row, w.covariates, w.lanes[OBSERVATION], ahead, w.code.covariate_columns)


@inline
def _begin_run(w: LoopMemory, lane: int, run: int) -> None:
    w.lanes[RUN, lane] = run
    w.lanes[OUTPUT, lane] = w.first_output[run]
    w.lanes[OBSERVATION, lane] = w.first_output[run] % max(len(w.covariates), 1)
    for k in range(len(w.outputs) if w.code.summed else 0):
        w.outputs[k, lane] = 0.0


@helper
def _end_run_if_done(w: LoopMemory, lane: int) -> None:
    run = w.lanes[RUN, lane]
    if w.lanes[OUTPUT, lane] == w.first_output[run + 1]:
        for k in range(len(w.code.entries) if w.code.summed else 0):
            entry = w.code.entries[k]
            w.results[_place(w, entry, run)] = w.outputs[entry[OUTPUT_ROW], lane]
        _rest(w, lane)


@inline
def _rest(w: LoopMemory, lane: int) -> None:
    w.lanes[RUN, lane] = w.lanes[OUTPUT, lane] = w.lanes[OBSERVATION, lane] = IDLE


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
        memory = np.zeros(length * program.size) if into is None else into

        self.results: dict[str, NDArray] = {}
        begin = 0
        for name, shape in program.shapes.items():
            end = begin + length * math.prod(shape)
            self.results[name] = memory[begin:end].reshape(length, *shape)
            begin = end

        covariates = np.empty((n_observations, len(program.covariates)))
        for k, leaf in enumerate(program.covariates):
            covariates[:, k] = covariate(leaf)
        self._shared: dict[str, Any] = arrays | {
            "code": program.listing,
            "covariates": covariates,
            "results": memory,
            "length": length,
        }
        self._by_worker: dict[int, LoopMemory] = {}

    def memory(self, worker: int) -> LoopMemory:
        """What the kernel ``run_loop`` takes, on the thread with this number."""
        if worker not in self._by_worker:
            self._by_worker[worker] = LoopMemory(
                **self._shared,
                runs=np.empty(len(self._shared["first_output"]) - 1, np.int64),
                inputs=rows(self._program.n_inputs),
                outputs=rows(self._program.n_outputs),
                lanes=np.zeros((4, LANES), np.int64),
            )
        return self._by_worker[worker]

    def run(self, worker: int, runs: NDArray) -> None:
        """Fill in the results of these runs, on the thread with this number."""
        memory = self.memory(worker)
        memory.runs[: len(runs)] = runs
        run_loop(memory, len(runs))
