"""``JointDensity.evaluate_some`` without Python: three kernels in a row, for the search for modes to call.

A search takes some tens of rounds, and the later ones have only a few subjects left. Python's part in such a round
would outweigh the arithmetic.
"""

from __future__ import annotations

from pynlmeode.backend.design import Placement, place
from pynlmeode.backend.kernels.engine import SteadyState
from pynlmeode.backend.kernels.records import solve_runs
from pynlmeode.backend.native.jit import helper
from pynlmeode.backend.native.structs import Ints, Struct, invoke
from pynlmeode.likelihood.observation_loop import LoopMemory, run_loop


class Pipeline(Struct):
    """The address of each kernel, and one thread's memory for it."""

    place: int  # 0 in NO_PIPELINE
    placement: Placement
    solve_runs: int
    engines: SteadyState
    run_loop: int
    loop: LoopMemory


NO_PIPELINE = Pipeline()  # for a density that takes more than those three kernels


def pipeline(placement: Placement, engines: SteadyState, loop: LoopMemory) -> Pipeline:
    """The pipeline that places the directions, solves the runs, and sums over their observations."""
    return Pipeline(
        place=place.address,
        placement=placement,
        solve_runs=solve_runs.address,
        engines=engines,
        run_loop=run_loop.address,
        loop=loop,
    )


@helper
def run_pipeline(w: Pipeline, subjects: Ints, count: int) -> bool:
    """Evaluate the first ``count`` of ``subjects``. False if that is left to Python, as when the solver lacks room."""
    if not w.place:
        return False
    for i in range(count):
        w.placement.subjects[i] = subjects[i]
    n_runs = invoke(w.place, w.placement, count)
    for i in range(n_runs):
        w.engines.main.runs[i] = w.loop.runs[i] = w.placement.runs[i]
    if invoke(w.solve_runs, w.engines, n_runs):
        return False
    invoke(w.run_loop, w.loop, n_runs)
    return True
