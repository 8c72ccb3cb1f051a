"""The continuous-discrete extended Kalman filter (Jazwinski 1970, 8.3), written out as a larger system of ODEs.

For dx = f dt + G dW, the mean follows f and the covariance dP/dt = J P + P J' + G G', with J = df/dx along the mean.
The filter is then differentiated and solved like any other model, and is exact when the model is linear.

A censored measurement leaves the states not quite normal. The filter goes on with the normal distribution that has
their exact mean and covariance, which is called assumed density filtering.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from pynlmeode.backend.dynamics import Dosing, Dynamics, SystemNoise
from pynlmeode.backend.jets import Matrix, jacobian
from pynlmeode.model.distributions.logarithms import LOG_2PI, log_normal_cdf, log_one_minus_exp
from pynlmeode.model.language.expression import ZERO, Expr, apply, leaves, substitute, symbol
from pynlmeode.model.language.functions import absolute, exp, ifelse, less, maximum, minimum

SINGULAR = 1e-10  # a pivot below this share of its variance is rounding error: the state shares all its noise


def with_covariance(dynamics: Dynamics) -> Dynamics:
    """The dynamics of the mean and covariance, with the updates and outputs that ``noise.purpose`` asks for.

    - ``"filter"``: the outputs given, or else the mean and variance of each measurement given those before.
    - ``"smooth"``: the states before and after the measurement; then their covariances before it, after it, and with
      the states at the last output.
    - ``"draw"``: the outputs at a draw of the states; then the sums of ``_Moments.draw``'s measures of nonlinearity.
    """
    assert dynamics.noise is not None
    moments = _Moments(dynamics, dynamics.noise)
    outputs = {"filter": moments.filter, "smooth": moments.smooth, "draw": moments.draw}[dynamics.noise.purpose]()
    added = len(moments.states) - len(dynamics.states)
    return replace(
        dynamics,
        outputs=tuple(outputs),
        states=tuple(moments.states),
        rhs=tuple(moments.rhs),
        initial=(*dynamics.initial, *[ZERO] * added),
        dosing=(*dynamics.dosing, *[Dosing()] * added),
        updates=tuple(moments.updates),
    )


def can_diverge(dynamics: Dynamics) -> bool:
    """Whether there is a filter that linearises, since the drift or a measurement's mean is not linear in the states.

    Given data that the model cannot have made, as with more drug than was dosed, such a filter overshoots. Its
    likelihood then swings with the parameters, where the true one only falls.
    """
    noise = dynamics.noise
    if noise is None or noise.purpose == "draw":
        return False
    return not _is_linear(jacobian([*dynamics.rhs, noise.mean], dynamics.states), dynamics.states)


def _is_linear(slopes: Matrix, states: Sequence[Expr]) -> bool:
    return set(states).isdisjoint(leaves(entry for row in slopes for entry in row))


def _dot(a: Iterable[Expr], b: Iterable[Expr]) -> Expr:
    return sum((x * y for x, y in zip(a, b, strict=True)), ZERO)


def _censored_innovation(noise: SystemNoise, sd: Expr) -> tuple[Expr, Expr]:
    """The mean and variance of the innovation over its ``sd``, given the range in which a censored value lies."""
    end = (noise.value - noise.mean) / sd
    mean, variance = _normal_below(noise.censoring * end)
    mean *= noise.censoring
    if noise.is_interval is ZERO:
        return mean, variance
    within = _normal_between(end, (noise.limit - noise.mean) / sd)
    return ifelse(noise.is_interval, within[0], mean), ifelse(noise.is_interval, within[1], variance)


def _density_over(z: Expr, log_probability: Expr) -> Expr:
    """phi(z) / probability, which is finite however far out z is."""
    return exp(-0.5 * (z * z + LOG_2PI) - log_probability)


def _normal_below(z: Expr) -> tuple[Expr, Expr]:
    """The mean and variance of a standard normal that is below z: -d and 1 - z d - d^2, with d = phi(z) / Phi(z)."""
    d = _density_over(z, log_normal_cdf(z))
    return -d, maximum(1 - d * (z + d), ZERO)


def _normal_between(one_end: Expr, other_end: Expr) -> tuple[Expr, Expr]:
    """The same between a and b: d(a) - d(b) and 1 + a d(a) - b d(b) - mean^2, with d = phi / (Phi(b) - Phi(a)).

    An interval in the upper half is mirrored, since the difference of two probabilities near 1 has no digits.
    """
    sign = ifelse(less(one_end + other_end, 0), 1, -1)
    a = minimum(sign * one_end, sign * other_end)
    b = maximum(sign * one_end, sign * other_end)
    log_probability = log_normal_cdf(b) + log_one_minus_exp(log_normal_cdf(a) - log_normal_cdf(b))
    at_a = _density_over(a, log_probability)
    at_b = _density_over(b, log_probability)
    mean = at_a - at_b
    return sign * mean, maximum(1 + a * at_a - b * at_b - mean * mean, ZERO)


class _Moments:
    """The ``states`` x and P with their ``rhs``. Each purpose's method sets the ``updates``, and gives the outputs."""

    def __init__(self, dynamics: Dynamics, noise: SystemNoise) -> None:
        self._dynamics = dynamics
        self._noise = noise
        self._x = x = dynamics.states
        self._own = len(noise.loadings)  # the model's states; a clock may follow them
        no_noise = [ZERO] * len(noise.loadings[0])
        self._g = g = [*map(list, noise.loadings), *[no_noise] * (len(x) - self._own)]
        self._j = j = jacobian(dynamics.rhs, x)
        self._uncertain = self._reached_by_noise()
        self._pairs = [(a, b) for a in self._uncertain for b in self._uncertain if a <= b]
        self._p = p = [[ZERO] * len(x) for _ in x]
        for a, b in self._pairs:
            p[a][b] = p[b][a] = symbol(("covariance", a, b))

        self.states = [*x, *self._upper(p)]
        self.rhs = [f * dynamics.gate for f in dynamics.rhs]
        self.rhs += [_dot(j[a], p[b]) + _dot(j[b], p[a]) + _dot(g[a], g[b]) for a, b in self._pairs]
        self.updates: list[Expr] = []

    def _reached_by_noise(self) -> list[int]:
        found: set[int] = set()
        new = {i for i, row in enumerate(self._g) if any(entry is not ZERO for entry in row)}
        while new:
            found |= new
            new = {i for i, row in enumerate(self._j) if any(row[k] is not ZERO for k in new)} - found
        return sorted(found)

    def _upper(self, covariance: Matrix) -> list[Expr]:
        """The entries of a covariance matrix that are states."""
        return [covariance[a][b] for a, b in self._pairs]

    def filter(self) -> list[Expr]:
        mean, covariance, variance = self._measure()
        self.updates = [*mean, *self._upper(covariance)]
        return list(self._dynamics.outputs) or [self._noise.mean, variance]

    def smooth(self) -> list[Expr]:
        mean, covariance, _ = self._measure()
        self.updates = [*mean, *self._upper(covariance)]
        # The covariance C between the state now and at the last output is all that a smoother needs of J: dC/dt = J C.
        entries = [(a, b) for a in self._uncertain for b in self._uncertain]
        lagged = [[ZERO] * len(self._x) for _ in self._x]
        for a, b in entries:
            lagged[a][b] = symbol(("lagged", a, b))
        for a, b in entries:
            self.states.append(lagged[a][b])
            self.rhs.append(_dot(self._j[a], (row[b] for row in lagged)))
            self.updates.append(covariance[a][b])
        outputs = [*self._x[: self._own], *mean[: self._own]]
        for matrix in (self._p, covariance, lagged):
            for row in matrix[: self._own]:
                outputs += row[: self._own]
        return outputs

    def _measure(self) -> tuple[list[Expr], Matrix, Expr]:
        """The mean and covariance after a record's measurement, if it has one; and that measurement's variance.

        With c the gradient of its mean and R the variance of its error, the gain is K = P c / (c' P c + R). Joseph's
        form, (I - K c') P (I - K c')' + K R K', keeps the covariance positive. A censored innovation is not known:
        its mean takes its place, and its variance is added to that R.
        """
        noise = self._noise
        p = self._p
        n = len(self._x)
        (c,) = jacobian([noise.mean], self._x)
        pc = [_dot(row, c) for row in p]
        variance = _dot(c, pc) + noise.variance
        gain = [entry / variance for entry in pc]
        innovation = noise.value - noise.mean
        unknown = noise.variance
        if noise.censoring is not ZERO:
            sd = apply("sqrt", variance)
            standard_mean, standard_variance = _censored_innovation(noise, sd)
            innovation = ifelse(noise.censoring, sd * standard_mean, innovation)
            unknown += ifelse(noise.censoring, variance * standard_variance, ZERO)
        mean = [ifelse(noise.measured, x + k * innovation, x) for x, k in zip(self._x, gain, strict=True)]
        covariance = [[ZERO] * n for _ in range(n)]
        for a in range(n):
            reduced = [p[a][b] - gain[a] * pc[b] for b in range(n)]  # a row of (I - K c') P
            correction = unknown * gain[a] - _dot(reduced, c)
            for b in range(a, n):
                after = reduced[b] + correction * gain[b]
                covariance[a][b] = covariance[b][a] = ifelse(noise.measured, after, p[a][b])
        return mean, covariance, variance

    def draw(self) -> list[Expr]:
        x = self._x
        for i in range(len(x)):  # Ito's term, so that the mean of a nonlinear drift is right to the next order
            hessian = jacobian(self._j[i], x)
            trace = sum((hessian[a][b] * self._p[a][b] for a in self._uncertain for b in self._uncertain), ZERO)
            self.rhs[i] += 0.5 * self._dynamics.gate * trace
        moves = self._moves()
        drawn = {state: state + move for state, move in zip(x, moves, strict=True)}
        measures = self._nonlinearity(drawn, moves)
        sums = [symbol(("nonlinearity", k)) for k in range(len(measures))]
        new_sums = [total + term for total, term in zip(sums, measures, strict=True)]
        self.states += sums
        self.rhs += [ZERO] * len(sums)
        self.updates = [*drawn.values(), *[ZERO] * len(self._pairs), *new_sums]
        return [*substitute(self._dynamics.outputs, drawn), *new_sums]

    def _moves(self) -> list[Expr]:
        """A draw from N(0, P): the Cholesky factor of P times the record's standard normal numbers."""
        x = self._x
        p = self._p
        n = self._own
        root = [[ZERO] * len(x) for _ in x]
        for j in range(n):
            pivot = p[j][j] - _dot(root[j], root[j])
            inverse = ifelse(less(SINGULAR * p[j][j], pivot), 1 / apply("sqrt", pivot), ZERO)
            for i in range(j, n):
                root[i][j] = (p[i][j] - _dot(root[i][:j], root[j][:j])) * inverse
        moves = [_dot(row[:n], self._noise.normals) for row in root]
        if _is_linear(self._j, x):  # so the draw is exact
            return moves
        # A state with no noise of its own, such as an emptying depot, is not carried through zero by a normal draw.
        quiet = [i for i in range(n) if all(entry is ZERO for entry in self._g[i])]
        crossing = sum((less(x[i] * (x[i] + moves[i]), 0) for i in quiet), ZERO)
        return [ifelse(crossing, ZERO, move) if i in quiet else move for i, move in enumerate(moves)]

    def _nonlinearity(self, drawn: dict[Expr, Expr], moves: Sequence[Expr]) -> list[Expr]:
        """For choosing the step: five measures, each for every state in turn.

        They are the part of the drift's change over the draw that is not linear; the variance of the draw; the drift's
        magnitude; the change in the diffusion (the diagonal of G G') over the draw; and the diffusion itself.
        """
        own = range(self._own)
        drift = self._dynamics.rhs[: self._own]
        diffusion = [_dot(self._g[i], self._g[i]) for i in own]
        new_drift = substitute(drift, drawn)
        new_diffusion = substitute(diffusion, drawn)
        return [
            *(absolute(new_drift[i] - drift[i] - _dot(self._j[i], moves)) for i in own),
            *(self._p[i][i] for i in own),
            *map(absolute, drift),
            *(absolute(new_diffusion[i] - diffusion[i]) for i in own),
            *diffusion,
        ]
