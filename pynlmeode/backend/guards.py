"""Tests that never switch as the parameters move, such as those in abs(b * cp) and ifelse(cp > 0, log(cp), 0).

They put no kink in a prediction, so a model that has only these is searched as a smooth one.
"""

from __future__ import annotations

from pynlmeode.backend.dynamics import Dynamics
from pynlmeode.model.language.expression import ZERO, Expr, leaves, substitute

_NEVER_NEGATIVE = ("exp", "expit", "sqrt")
_PRODUCTS = ("mul", "div", "neg")


def is_idle(test: Expr, dynamics: Dynamics) -> bool:
    """Whether this comparison is one of zero with a product of factors that each keep their sign at a record."""
    if not any(side is ZERO for side in test.args):
        return False
    directions = set(dynamics.directions)
    moving = {*directions, *dynamics.states}
    factors = list(test.args)
    seen = set()
    while factors:
        factor = factors.pop()
        if factor in seen or factor.op in _NEVER_NEGATIVE:
            continue
        seen.add(factor)
        inputs = set(leaves([factor]))
        if factor.op in _PRODUCTS:
            factors += factor.args
        elif not (inputs <= directions or inputs.isdisjoint(moving) or _is_amount(factor, dynamics)):
            return False
    return True


def _is_amount(expr: Expr, dynamics: Dynamics) -> bool:
    """Whether this is a state that starts empty, and would stay so without doses."""
    if expr not in set(dynamics.states):
        return False
    i = [state is expr for state in dynamics.states].index(True)
    (inflow,) = substitute([dynamics.rhs[i]], dict.fromkeys(dynamics.states, ZERO))
    return dynamics.initial[i] is ZERO and inflow is ZERO
