"""Kernels between the variance parameters and the linear model: its weights, and the derivatives that come back.

The variance parameters are the residual ones and then those of L. ``kernels`` has the notation.
"""

from __future__ import annotations

import math

from pynlmeode.backend.algebra import LARGEST_PRODUCT, clear, dot, multiply
from pynlmeode.backend.native.jit import Kernel
from pynlmeode.backend.native.structs import Floats, Floats2, Floats3, Ints, Struct
from pynlmeode.likelihood.moments import VARIANCE


class Variances(Struct):
    """The arrays for n observations."""

    jets: Floats3  # the evaluator's
    components: Ints  # those of the jets that are derivatives in the residual parameters
    root: Floats2  # (q, q): L
    root_slopes: Floats3  # (its parameters, q, q)
    # From ``weigh``
    weights: Floats  # (n,): 1 / SD
    log_slopes: Floats2  # (residual parameters, n): the derivatives of the log variance
    log_determinant: Floats  # (1,): the sum of the log variances
    # For ``differentiate_variances`` and ``residual_information``
    leverage: Floats  # (n,)
    explained: Floats  # (n,): 1 less the objective's derivative in the log variance
    omega_gradient: Floats2  # (q, q): G, the derivative in Omega = L L'
    in_root: Floats2  # (q, q): G L
    gradient: Floats  # (variance parameters,)
    information: Floats2  # (variance parameters, variance parameters)


@Kernel
def weigh(w: Variances, unused: int) -> int:
    """Take the residual variances from the jets. The log-determinant is not finite unless they are all positive."""
    product = 1.0
    logarithm = 0.0
    for j in range(len(w.weights)):
        variance = w.jets[j, VARIANCE]
        sd = math.sqrt(variance[0])
        weight = 1.0 / sd
        w.weights[j] = weight
        for k in range(len(w.components)):
            w.log_slopes[k, j] = variance[w.components[k]] * weight * weight
        product *= sd
        if not 1 / LARGEST_PRODUCT < product < LARGEST_PRODUCT:
            logarithm += math.log(product)
            product = 1.0
    w.log_determinant[0] = 2.0 * (logarithm + math.log(product))
    return 0


@Kernel
def differentiate_variances(w: Variances, unused: int) -> int:
    """Fill ``gradient``. The derivative in L is 2 G L."""
    n_residual = len(w.components)
    q = len(w.in_root)
    for k in range(n_residual):
        total = 0.0
        for j in range(len(w.explained)):
            total += (1.0 - w.explained[j]) * w.log_slopes[k, j]
        w.gradient[k] = total
    multiply(w.omega_gradient, w.root, q, q, w.in_root)
    for k in range(len(w.root_slopes)):
        total = 0.0
        for r in range(q):
            total += dot(w.root_slopes[k, r], w.in_root[r], q)
        w.gradient[n_residual + k] = 2.0 * total
    return 0


@Kernel
def residual_information(w: Variances, unused: int) -> int:
    """Clear ``information``, and fill the part of the residual parameters as it is for independent rows."""
    clear(w.information)
    for k in range(len(w.components)):
        for m in range(k + 1):
            total = 0.0
            for j in range(len(w.leverage)):
                total += (1.0 - w.leverage[j]) * w.log_slopes[k, j] * w.log_slopes[m, j]
            w.information[k, m] = w.information[m, k] = total
    return 0
