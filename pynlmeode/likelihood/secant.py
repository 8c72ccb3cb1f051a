"""A curvature with which Gauss-Newton steps reach a mode from far away, when the residual SD grows with the prediction.

Under a proportional error, an observation's deviance is far from a parabola in its prediction f. Where f is much too
low, Newton's method raises it by only a third in each step; and where it is much too high, the deviance is nearly flat.
Iteratively reweighted least squares (Green 1984) takes the slope of a secant instead: the deviance's derivative, over
the distance to the observation y. Predictions respond to random effects by factors, so that distance is f log(y / f).
"""

from __future__ import annotations

from pynlmeode.backend.jets import jacobian
from pynlmeode.model.language.expression import Expr, apply, constant
from pynlmeode.model.language.functions import maximum

LEAST_RATIO = 0.05  # for y / f; an observation may be zero or negative


def secant_curvature(y: Expr, mean: Expr, variance: Expr) -> Expr:
    """What stands for the second derivative of (y - f)^2 / v + log(v) in the ``mean`` f, a symbol that v follows.

    With k = v' / (2 v) and r = 1 + k (y - f), it is 2 r m / v + 4 k^2. For a proportional error r is y / f. The
    logarithmic mean m = (r - 1) / log(r) is taken by Simpson's rule. At y = f this is the expected curvature.
    """
    ((slope,),) = jacobian([variance], [mean])
    k = slope / (2 * variance)
    ratio = maximum(1 + k * (y - mean), constant(LEAST_RATIO))
    logarithmic_mean = (1 + 4 * apply("sqrt", ratio) + ratio) / 6
    return 2 * ratio * logarithmic_mean / variance + 4 * k * k
