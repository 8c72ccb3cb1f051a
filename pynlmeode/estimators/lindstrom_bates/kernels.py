"""Kernels for the linearised model w = X b + Z eta + e, with eta = L u, which work on each subject's small blocks.

b is the step in the p fixed effects, eta holds a subject's q random effects, and u is standard normal. Each row is
multiplied by a weight that gives e unit variance; in the formulas here Z, X and w are the weighted ones. A subject's
w then has the covariance V = I + Z L L'Z'. No matrix has a side as long as the data (Pinheiro and Bates 2000,
sections 2.2 and 7.2).
"""

from __future__ import annotations

import math

from pynlmeode.backend.algebra import cholesky, clear, dot, invert, multiply, sandwich, transform
from pynlmeode.backend.design import Design
from pynlmeode.backend.native.jit import Kernel, helper
from pynlmeode.backend.native.structs import Floats, Floats2, Floats3, Ints, Struct

ALIASED = 1e-11  # a pivot below this share of its diagonal entry is rounding error: the others determine that effect
HUGE_PIVOT = 1e150  # takes its place, which gives that fixed effect no step and no variance
TINY = 1e-300  # keeps a logarithm finite


class Linearisation(Struct):
    """The nonlinear model at one point, and the linear model to be made from it, for n observations."""

    design: Design
    jets: Floats3  # (n, mean and variance, 1 + directions): the evaluator's values and first derivatives
    mean: int  # the place of the mean, f, on that middle axis
    y: Floats  # (n,)
    eta: Floats2  # (subjects, q)
    matrix: Floats2  # (n, q + p + 1): the result, [Z X w], not yet weighted


@Kernel
def linearise(point: Linearisation, unused: int) -> int:
    """Z = df/deta, X = df/dbeta, and the working response w = y - f + Z eta."""
    design = point.design
    q = len(design.eta_direction)
    p = len(point.matrix[0]) - q - 1
    for subject in range(len(point.eta)):
        for run in range(design.first_run[subject], design.first_run[subject + 1]):
            for j in range(design.first_output[run], design.first_output[run + 1]):
                row = point.matrix[j]
                f = point.jets[j, point.mean]
                for r in range(q):
                    row[r] = design.z[run, r] * f[1 + design.eta_direction[r]]
                for c in range(p):
                    row[q + c] = design.x[run, c] * f[1 + design.theta_direction[c]]
                row[q + p] = point.y[j] - f[0] + dot(row, point.eta[subject], q)
    return 0


class LinearBlocks(Struct):
    """The arrays of the linear model that all threads share. Each thread writes only its own subjects' parts."""

    # Given
    first_row: Ints  # (subjects + 1,): where each subject's rows begin
    matrix: Floats2  # (n, q + p + 1): [Z X w] before weighting
    weights: Floats  # (n,)
    root: Floats2  # (q, q): L
    root_transposed: Floats2  # (q, q)
    step: Floats  # (p,): b
    covariance: Floats2  # (p, p): of b, inv(X' inv(V) X)
    reml: int
    # From ``eliminate``
    cross: Floats3  # (subjects, q, q + p + 1): Z'[Z X w]
    eta_covariances: Floats3  # (subjects, q, q): W = L inv(H) L', of eta given the data, with H = I + L'Z'Z L
    solved: Floats3  # (subjects, q, q + p + 1): W Z'[Z X w]
    # From ``substitute``
    eta: Floats2  # (subjects, q): W Z'(w - X b)
    u: Floats2  # (subjects, q)
    residuals: Floats  # (n,): e = w - X b - Z eta, which equals inv(V) (w - X b)
    eta_scores: Floats2  # (subjects, q): Z'e
    # From ``differentiate``
    leverage: Floats  # (n,): the diagonal of I - P
    explained: Floats  # (n,): that plus e^2; for independent rows, 1 less the derivative in the log variance
    precisions: Floats3  # (subjects, q, q): Z' inv(V) Z
    adjoint: Floats2  # (n, q + p + 1): half the derivative of -2 log-likelihood in [Z X w]; empty if not wanted


class Chunk(Struct):
    """One thread's subjects, its sums over them, and each kernel's own working space."""

    blocks: LinearBlocks
    subjects: Ints  # a kernel's second argument says how many of these are in use
    # For ``eliminate``
    reduced: Floats2  # (p + 1, p + 1): the sum of [X w]' inv(V) [X w]
    log_determinant: Floats  # (1,): the sum of log|V|, which equals log|H|
    h_factor: Floats2  # (q, q): H, and then its Cholesky factor
    h_inverse: Floats2  # (q, q)
    half_product: Floats2  # (q, q): A B, on the way to A B A'
    spherical: Floats2  # (q, q + p + 1): L'Z'[Z X w], and then inv(H) times that
    # For ``substitute``
    squares: Floats  # (1,): the sum of e'e + u'u
    # For ``differentiate``
    omega_gradient: Floats2  # (q, q): the sum of the derivatives of -2 log-likelihood in Omega = L L'
    marginal_cross: Floats2  # (q, q + p): Z' inv(V) [Z X]
    x_row: Floats  # (p,): a row of inv(V) X, or of Z' inv(V) X
    x_row_solved: Floats  # (p,): that row times the covariance of b


@Kernel
def eliminate(chunk: Chunk, count: int) -> int:
    """Eliminate the random effects, by Woodbury's identity inv(V) = I - Z W Z'.

    Where the residual error is far smaller than the random effects, the two terms nearly cancel, and the rounding
    error of W would outweigh their difference. So W is applied through the Cholesky factor of H.
    """
    blocks = chunk.blocks
    reduced = chunk.reduced
    q = len(blocks.root)
    size = len(reduced)
    clear(reduced)
    log_determinant = 0.0
    for i in range(count):
        subject = chunk.subjects[i]
        cross = blocks.cross[subject]
        clear(cross)
        for j in range(blocks.first_row[subject], blocks.first_row[subject + 1]):
            row = blocks.matrix[j]
            weight = blocks.weights[j] * blocks.weights[j]
            for r in range(q):
                if row[r] != 0.0:  # with nested groups, most of Z is zero
                    for c in range(q + size):
                        cross[r, c] += weight * row[r] * row[c]
            for r in range(size):
                weighted = weight * row[q + r]
                if weighted != 0.0:  # with a factor of many levels, so is most of X
                    for c in range(size):
                        reduced[r, c] += weighted * row[q + c]

        sandwich(blocks.root_transposed, cross, q, 1.0, chunk.half_product, chunk.h_factor)
        log_determinant += cholesky(chunk.h_factor, q)
        invert(chunk.h_factor, q, chunk.h_inverse)
        sandwich(blocks.root, chunk.h_inverse, q, 0.0, chunk.half_product, blocks.eta_covariances[subject])

        spherical = chunk.spherical
        multiply(blocks.root_transposed, cross, q, q + size, spherical)
        _solve_forwards(chunk.h_factor, q, spherical)
        for k in range(q):
            for r in range(size):
                for c in range(size):
                    reduced[r, c] -= spherical[k, q + r] * spherical[k, q + c]
        _solve_backwards(chunk.h_factor, q, spherical)
        multiply(blocks.root, spherical, q, q + size, blocks.solved[subject])
    chunk.log_determinant[0] = log_determinant
    return 0


@helper
def _solve_forwards(factor: Floats2, n: int, b: Floats2) -> None:
    """Overwrite the matrix b with inv(C) b, for the lower triangular ``factor`` C."""
    for i in range(n):
        for k in range(i):
            _subtract_row(b, i, factor[i, k], k)
        _scale_row(b, i, 1.0 / factor[i, i])


@helper
def _solve_backwards(factor: Floats2, n: int, b: Floats2) -> None:
    """Overwrite the matrix b with inv(C') b."""
    for i in range(n - 1, -1, -1):
        for k in range(i + 1, n):
            _subtract_row(b, i, factor[k, i], k)
        _scale_row(b, i, 1.0 / factor[i, i])


@helper
def _subtract_row(b: Floats2, row: int, multiple: float, other: int) -> None:
    if multiple != 0.0:
        for c in range(len(b[row])):
            b[row, c] -= multiple * b[other, c]


@helper
def _scale_row(b: Floats2, row: int, multiple: float) -> None:
    for c in range(len(b[row])):
        b[row, c] *= multiple


class NormalEquations(Struct):
    """Generalised least squares for the fixed effects, once the random effects are eliminated."""

    reduced: Floats2  # (p + 1, p + 1): [X w]' inv(V) [X w], over all subjects
    factor: Floats2  # (p, p): the Cholesky factor of X' inv(V) X
    log_determinant: Floats  # (1,): log|X' inv(V) X|
    covariance: Floats2  # (p, p): inv(X' inv(V) X)
    solution: Floats  # (p,): the best b, covariance X' inv(V) w


@Kernel
def solve_normal_equations(equations: NormalEquations, unused: int) -> int:
    """Fill in all that follows from ``reduced``. A fixed effect that the others determine is left where it is."""
    reduced = equations.reduced
    factor = equations.factor
    p = len(equations.solution)
    log_determinant = 0.0
    for j in range(p):
        for i in range(j, p):
            factor[i, j] = reduced[i, j] - dot(factor[i], factor[j], j)
        least = ALIASED * reduced[j, j] + TINY
        log_determinant += math.log(max(factor[j, j], least))
        factor[j, j] = math.sqrt(factor[j, j]) if factor[j, j] > least else HUGE_PIVOT
        for i in range(j + 1, p):
            factor[i, j] /= factor[j, j]
    equations.log_determinant[0] = log_determinant
    clear(equations.covariance)
    for j in range(p):
        equations.covariance[j, j] = 1.0
    _solve_forwards(factor, p, equations.covariance)  # by whole rows, which is quicker than ``invert`` for a large p
    _solve_backwards(factor, p, equations.covariance)
    transform(equations.covariance, reduced[p], p, equations.solution)
    return 0


@Kernel
def substitute(chunk: Chunk, count: int) -> int:
    """After ``eliminate``: the best random effects for the step b, the residuals, and the penalised sum of squares."""
    blocks = chunk.blocks
    step = blocks.step
    q = len(blocks.root)
    p = len(step)
    total = 0.0
    for i in range(count):
        subject = chunk.subjects[i]
        eta = blocks.eta[subject]
        eta_score = blocks.eta_scores[subject]
        solved = blocks.solved[subject]
        for r in range(q):
            eta_score[r] = 0.0
            eta[r] = solved[r, q + p]
            for c in range(p):
                eta[r] -= solved[r, q + c] * step[c]

        squares = 0.0
        for j in range(blocks.first_row[subject], blocks.first_row[subject + 1]):
            row = blocks.matrix[j]
            residual = row[q + p] - dot(row, eta, q)
            for c in range(p):
                residual -= row[q + c] * step[c]
            residual *= blocks.weights[j]
            blocks.residuals[j] = residual
            squares += residual * residual
            for r in range(q):
                eta_score[r] += row[r] * blocks.weights[j] * residual

        u = blocks.u[subject]
        transform(blocks.root_transposed, eta_score, q, u)  # at the minimum u = L'Z'e, even where L is singular
        total += squares + dot(u, u, q)
    chunk.squares[0] = total
    return 0


@Kernel
def differentiate(chunk: Chunk, count: int) -> int:
    """After ``substitute``: the parts of the gradient of -2 log-likelihood, whose derivative in V is P - e e'.

    P is inv(V) for maximum likelihood. For REML it is inv(V) - inv(V) X C X' inv(V), with C the covariance of b.
    """
    blocks = chunk.blocks
    restricted = len(blocks.step) if blocks.reml else 0  # the number of columns of X in P's second term
    clear(chunk.omega_gradient)
    for i in range(count):
        _differentiate_rows(chunk, chunk.subjects[i], restricted)
        _differentiate_omega(chunk, chunk.subjects[i], restricted)
    return 0


@helper
def _times_covariance(blocks: LinearBlocks, x: Floats, n: int, out: Floats) -> None:
    """out = x' C, for the covariance C of b. Zeros in x, as in a factor's columns, cost nothing."""
    for c in range(n):
        out[c] = 0.0
    for k in range(n):
        multiple = x[k]
        if multiple != 0.0:
            for c in range(n):
                out[c] += multiple * blocks.covariance[k, c]


@helper
def _differentiate_rows(chunk: Chunk, subject: int, restricted: int) -> None:
    """The leverage of each of a subject's rows and, if it is wanted, its adjoint."""
    blocks = chunk.blocks
    q = len(blocks.root)
    p = len(blocks.step)
    solved = blocks.solved[subject]
    eta_covariance = blocks.eta_covariances[subject]
    x_row = chunk.x_row
    x_row_solved = chunk.x_row_solved
    for j in range(blocks.first_row[subject], blocks.first_row[subject + 1]):
        row = blocks.matrix[j]
        leverage = 0.0
        for c in range(restricted):
            x_row[c] = row[q + c]
        for r in range(q):
            if row[r] != 0.0:
                leverage += row[r] * dot(eta_covariance[r], row, q)
                for c in range(restricted):
                    x_row[c] -= row[r] * solved[r, q + c]
        if restricted:
            _times_covariance(blocks, x_row, restricted, x_row_solved)
            leverage += dot(x_row, x_row_solved, restricted)
        blocks.leverage[j] = leverage * blocks.weights[j] * blocks.weights[j]
        blocks.explained[j] = blocks.leverage[j] + blocks.residuals[j] * blocks.residuals[j]

        if len(blocks.adjoint):  # only for rows that come whitened, and so have weights of 1
            adjoint = blocks.adjoint[j]
            residual = blocks.residuals[j]
            for r in range(q):
                adjoint[r] = dot(eta_covariance[r], row, q) - residual * blocks.eta[subject, r]
                for c in range(restricted):
                    adjoint[r] -= solved[r, q + c] * x_row_solved[c]
            for c in range(p):
                adjoint[q + c] = -residual * blocks.step[c]
            for c in range(restricted):
                adjoint[q + c] += x_row_solved[c]
            adjoint[q + p] = residual


@helper
def _differentiate_omega(chunk: Chunk, subject: int, restricted: int) -> None:
    """Add a subject's Z'P Z - Z'e e'Z to the gradient in Omega, and keep its Z' inv(V) Z."""
    blocks = chunk.blocks
    q = len(blocks.root)
    cross = blocks.cross[subject]
    eta_score = blocks.eta_scores[subject]
    marginal = chunk.marginal_cross
    multiply(cross, blocks.solved[subject], q, q + restricted, marginal)
    for r in range(q):
        for c in range(q + restricted):
            marginal[r, c] = cross[r, c] - marginal[r, c]
    for r in range(q):
        for c in range(restricted):
            chunk.x_row[c] = marginal[r, q + c]
        _times_covariance(blocks, chunk.x_row, restricted, chunk.x_row_solved)
        for s in range(q):
            blocks.precisions[subject, r, s] = marginal[r, s]
            chunk.omega_gradient[r, s] += marginal[r, s] - eta_score[r] * eta_score[s]
            for c in range(restricted):
                chunk.omega_gradient[r, s] -= chunk.x_row_solved[c] * marginal[s, q + c]
