"""Kernels for the linearised model w = X b + Z eta + e, with eta = L u, which work on each subject's small blocks.

b is the step in the p fixed effects, eta holds a subject's q random effects, and u is standard normal. Each row is
multiplied by a weight that gives e unit variance; in the formulas here Z, X and w are the weighted ones. A subject's
w then has the covariance V = I + Z L L'Z'. No matrix has a side as long as the data (Pinheiro and Bates 2000,
sections 2.2 and 7.2).
"""

from __future__ import annotations

import math

from pynlmeode.backend.algebra import cholesky, clear, dot, transform
from pynlmeode.backend.design import Design
from pynlmeode.backend.native.jit import Kernel, helper
from pynlmeode.backend.native.structs import Floats, Floats2, Floats3, Ints, Struct
from pynlmeode.estimators.lindstrom_bates.row_algebra import (
    Wide,
    add_row,
    clear_row,
    copy_row,
    multiply_rows,
    solve_backwards,
    solve_forwards,
    weighted_square,
)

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
    p: int
    matrix: Floats2  # (n, q + p + 1 or more): the result, [Z X w], not yet weighted


@Kernel
def linearise(point: Linearisation, unused: int) -> int:
    """Z = df/deta, X = df/dbeta, and the working response w = y - f + Z eta."""
    design = point.design
    q = len(design.eta_direction)
    p = point.p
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
    matrix: Wide  # (n, q + p + 1): [Z X w] before weighting
    weights: Floats  # (n,)
    root: Floats2  # (q, q): L
    root_transposed: Floats2  # (q, q)
    step: Floats  # (p,): b
    covariance: Floats2  # (p, p or more): of b, inv(X' inv(V) X)
    reml: int
    # From ``eliminate``
    cross: Wide  # (subjects times q, q + p + 1): Z'[Z X w]
    eta_covariances: Wide  # (subjects times q, q): W = L inv(H) L', of eta given the data, with H = I + L'Z'Z L
    solved: Wide  # (subjects times q, q + p + 1): W Z'[Z X w]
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
    cross_products: Wide  # (q + p + 1 and padding, q + p + 1): one subject's [Z X w]'[Z X w]
    reduced: Wide  # (p + 1, q + p + 1): after the first q columns, the sum of [X w]' inv(V) [X w]
    log_determinant: Floats  # (1,): the sum of log|V|, which equals log|H|
    h_factor: Floats2  # (q, q): H, and then its Cholesky factor C
    root_transposed: Wide  # (q, q)
    half_covariance: Wide  # (q, q): inv(C) L', whose square is W
    spherical: Wide  # (q, q + p + 1): L'Z'[Z X w], and then inv(H) times that
    # For ``substitute``
    squares: Floats  # (1,): the sum of e'e + u'u
    products: Wide  # (1, q): e'Z; and for ``differentiate``, a row of Z times W
    # For ``differentiate``
    omega_gradient: Floats2  # (q, q): the sum of the derivatives of -2 log-likelihood in Omega = L L'
    marginal_cross: Wide  # (q, q + p + 1): Z' inv(V) [Z X w]
    x_row: Floats  # (p,): a row of inv(V) X, or of Z' inv(V) X
    x_row_solved: Floats  # (p,): that row times the covariance of b


@Kernel
def eliminate(chunk: Chunk, count: int) -> int:
    """Eliminate the random effects, by Woodbury's identity inv(V) = I - Z W Z'.

    Where the residual error is far smaller than the random effects, the two terms nearly cancel, and the rounding
    error of W would outweigh their difference. So W is applied through the Cholesky factor of H.
    """
    blocks = chunk.blocks
    reduced = chunk.reduced.vectors
    spherical = chunk.spherical
    q = len(blocks.root)
    clear(chunk.reduced.numbers)
    for r in range(q):
        for s in range(q):
            chunk.root_transposed.numbers[r, s] = blocks.root_transposed[r, s]
    log_determinant = 0.0
    for i in range(count):
        subject = chunk.subjects[i]
        _add_cross_products(chunk, subject)
        multiply_rows(blocks.root_transposed, blocks.cross.vectors, subject * q, spherical.vectors, 0)
        for r in range(q):
            for s in range(r + 1):
                chunk.h_factor[r, s] = dot(spherical.numbers[r], blocks.root_transposed[s], q)
            chunk.h_factor[r, r] += 1.0
        log_determinant += cholesky(chunk.h_factor, q)
        _fill_eta_covariance(chunk, subject)

        solve_forwards(chunk.h_factor, spherical.vectors)
        for k in range(q):
            for r in range(len(reduced)):
                add_row(reduced[r], -spherical.numbers[k, q + r], spherical.vectors[k])
        solve_backwards(chunk.h_factor, spherical.vectors)
        multiply_rows(blocks.root, spherical.vectors, 0, blocks.solved.vectors, subject * q)
    chunk.log_determinant[0] = log_determinant
    return 0


@helper
def _add_cross_products(chunk: Chunk, subject: int) -> None:
    """Fill the subject's Z'[Z X w], and add its [X w]'[Z X w] to ``reduced``."""
    blocks = chunk.blocks
    q = len(blocks.root)
    reduced = chunk.reduced.vectors
    products = chunk.cross_products.vectors
    first, end = blocks.first_row[subject], blocks.first_row[subject + 1]
    weighted_square(blocks.matrix, blocks.weights, first, end, q + len(reduced), products)
    for r in range(q):
        copy_row(blocks.cross.vectors[subject * q + r], products[r])
    for r in range(len(reduced)):
        add_row(reduced[r], 1.0, products[q + r])


@helper
def _fill_eta_covariance(chunk: Chunk, subject: int) -> None:
    half = chunk.half_covariance
    q = len(chunk.h_factor)
    for r in range(q):
        copy_row(half.vectors[r], chunk.root_transposed.vectors[r])
    solve_forwards(chunk.h_factor, half.vectors)
    for r in range(q):
        row = chunk.blocks.eta_covariances.vectors[subject * q + r]
        clear_row(row)
        for k in range(q):
            add_row(row, half.numbers[k, r], half.vectors[k])


class NormalEquations(Struct):
    """Generalised least squares for the fixed effects, once the random effects are eliminated."""

    reduced: Floats2  # (p + 1, p + 1): [X w]' inv(V) [X w], over all subjects
    factor: Floats2  # (p, p): the Cholesky factor of X' inv(V) X
    log_determinant: Floats  # (1,): log|X' inv(V) X|
    covariance: Wide  # (p, p): inv(X' inv(V) X)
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
    covariance = equations.covariance
    clear(covariance.numbers)
    for j in range(p):
        covariance.numbers[j, j] = 1.0
    solve_forwards(factor, covariance.vectors)
    solve_backwards(factor, covariance.vectors)
    transform(covariance.numbers, reduced[p], p, equations.solution)
    return 0


@Kernel
def substitute(chunk: Chunk, count: int) -> int:
    """After ``eliminate``: the best random effects for the step b, the residuals, and the penalised sum of squares."""
    blocks = chunk.blocks
    step = blocks.step
    q = len(blocks.root)
    p = len(step)
    n_steps = p if dot(step, step, p) else 0
    total = 0.0
    for i in range(count):
        subject = chunk.subjects[i]
        eta = blocks.eta[subject]
        eta_score = blocks.eta_scores[subject]
        for r in range(q):
            solved = blocks.solved.numbers[subject * q + r]
            eta[r] = solved[q + p]
            for c in range(n_steps):
                eta[r] -= solved[q + c] * step[c]
        clear_row(chunk.products.vectors[0])

        squares = 0.0
        for j in range(blocks.first_row[subject], blocks.first_row[subject + 1]):
            row = blocks.matrix.numbers[j]
            residual = row[q + p] - dot(row, eta, q)
            for c in range(n_steps):
                residual -= row[q + c] * step[c]
            residual *= blocks.weights[j]
            blocks.residuals[j] = residual
            squares += residual * residual
            add_row(chunk.products.vectors[0], blocks.weights[j] * residual, blocks.matrix.vectors[j])
        for r in range(q):
            eta_score[r] = chunk.products.numbers[0, r]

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
    solved = blocks.solved.numbers
    first = subject * q
    times_covariance = chunk.products.numbers[0]
    x_row = chunk.x_row
    x_row_solved = chunk.x_row_solved
    for j in range(blocks.first_row[subject], blocks.first_row[subject + 1]):
        row = blocks.matrix.numbers[j]
        clear_row(chunk.products.vectors[0])
        for r in range(q):
            add_row(chunk.products.vectors[0], row[r], blocks.eta_covariances.vectors[first + r])
        leverage = dot(times_covariance, row, q)
        if restricted:
            for c in range(restricted):
                x_row[c] = row[q + c]
            for r in range(q):
                if row[r] != 0.0:
                    for c in range(restricted):
                        x_row[c] -= row[r] * solved[first + r, q + c]
            _times_covariance(blocks, x_row, restricted, x_row_solved)
            leverage += dot(x_row, x_row_solved, restricted)
        blocks.leverage[j] = leverage * blocks.weights[j] * blocks.weights[j]
        blocks.explained[j] = blocks.leverage[j] + blocks.residuals[j] * blocks.residuals[j]

        if len(blocks.adjoint):  # only for rows that come whitened, and so have weights of 1
            adjoint = blocks.adjoint[j]
            residual = blocks.residuals[j]
            for r in range(q):
                adjoint[r] = times_covariance[r] - residual * blocks.eta[subject, r]
                for c in range(restricted):
                    adjoint[r] -= solved[first + r, q + c] * x_row_solved[c]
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
    first = subject * q
    eta_score = blocks.eta_scores[subject]
    marginal = chunk.marginal_cross
    for r in range(q):
        copy_row(marginal.vectors[r], blocks.cross.vectors[first + r])
        for k in range(q):
            add_row(marginal.vectors[r], -blocks.cross.numbers[first + r, k], blocks.solved.vectors[first + k])
        for s in range(q):
            blocks.precisions[subject, r, s] = marginal.numbers[r, s]
            chunk.omega_gradient[r, s] += marginal.numbers[r, s] - eta_score[r] * eta_score[s]
    for r in range(q if restricted else 0):
        for c in range(restricted):
            chunk.x_row[c] = marginal.numbers[r, q + c]
        _times_covariance(blocks, chunk.x_row, restricted, chunk.x_row_solved)
        for s in range(q):
            for c in range(restricted):
                chunk.omega_gradient[r, s] -= chunk.x_row_solved[c] * marginal.numbers[s, q + c]
