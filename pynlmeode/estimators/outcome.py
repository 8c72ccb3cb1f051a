"""What one search, from one start, gives back."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from numpy.typing import NDArray

from pynlmeode.estimators.coordinates import Coordinates
from pynlmeode.estimators.small_sample import Units
from pynlmeode.results.convergence import Status
from pynlmeode.results.estimate import Estimate

Report = Callable[[float], None]  # is given the objective after each iteration


class Outcome(NamedTuple):
    estimate: Estimate
    theta: NDArray
    doubtful: bool  # whether another start is worth trying
    coordinates: Coordinates  # of the search
    information: NDArray  # the expected Hessian of the objective in theta
    between: list[Units] | None = None  # what ``between_subjects`` gives, if the search has worked that out
    has_flat_mode: bool = False  # as in ``Evaluation``
    on_precision: tuple[str, ...] = ()  # those of the estimate's messages that say only that draws were too few


def failure_messages(status: Status, max_iter: int, nonsmooth: bool) -> list[str]:
    """What to tell the user of a search that ended with this status: one message, or none if all is well.

    ``nonsmooth`` says that a random effect moves an event, such as the end of a lag.
    """
    why = ", as a random effect moves an event past observations" if nonsmooth else ""
    causes = {
        Status.MAX_ITER: f"it reached max_iter = {max_iter}",
        Status.STALLED: "no step lowers the objective, which may have a kink",
        Status.NOT_FINITE: "the objective is not finite",
        Status.MODEL_FAILS: "the model fails close to the estimates",
        Status.NO_FIXED_POINT: f'the PNLS and LME steps do not settle on a common point{why}. Try method="focei"',
    }
    return [f"The fit has not converged: {causes[status]}."] if status in causes else []
