"""The PD stage under a cut: for each PK draw, a draw of the PD parameters given it.

One sweep for each PK draw does not converge to the cut distribution, because the PD parameters still depend on the PK
draw before (Plummer 2015). Where the PD data is precise, a new PK draw can move their posterior by hundreds of its own
SDs. So at each PK draw, a chain does two things:

1. It follows the posterior by Fisher scoring (``mcmc/scoring``), to the place that is as many SDs from the new mode as
   it was from the old. For a linear normal model with known variances, that is already an exact draw.
2. It takes a few *inner steps*, or sweeps, whose Metropolis tests correct what a normal approximation misses.

A pilot run estimates how many sweeps that needs (``inner_steps``). The main run checks the number, and starts again
with twice as many if the draws still change in the second half of them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pynlmeode.estimators.mcmc.chain_starts import Start, chain_starts
from pynlmeode.estimators.mcmc.metric import factor_eta_precisions
from pynlmeode.estimators.mcmc.sampler import Sampler
from pynlmeode.estimators.mcmc.sampling import SamplingSettings
from pynlmeode.estimators.mcmc.start import climb, disperse
from pynlmeode.estimators.mcmc.target import Point, Target
from pynlmeode.estimators.mcmc.warmup import tune
from pynlmeode.estimators.progress import Progress
from pynlmeode.results.posterior_draws import ChainValues, Draws, effect_sources, population_effects
from pynlmeode.studies.sequential.inner_steps import MAX_INNER_STEPS, Pilot

# A small study gets several PD chains for each PK chain, each with its own stretch of the PK draws.
SUBJECTS_PER_SOLVE = 320  # enough to spread Python's overhead
MIN_DRAWS_PER_CHAIN = 50  # so that a chain's warm-up is not wasted on a few draws
MIN_PD_CHAINS = 4  # to show how the information varies with the PK draw
MIN_WARMUP = 60  # the stretches share their PK chain's warm-up, but each takes at least so many sweeps

FOLLOWING_TOLERANCE = 0.5  # in SDs: a sweep closes a smaller gap as cheaply as a step of scoring does
MAX_FOLLOWING_STEPS = 25
FURTHEST_PLACE = 4.0  # in SDs: a chain that is further out has strayed, and is brought back

# The chains share one metric, unless the PK draws change its SDs by more than this factor: those of the coefficients,
# or of more than this share of the subjects.
SAME_METRIC = 1.4
OUTLYING_SUBJECTS = 0.1

PILOT_PK_DRAWS = 48
PILOT_SWEEPS = 16  # at first, at each PK draw
PILOT_TIME_CONSTANTS = 7  # a pilot must span so many, or it underestimates them; if not, it is run for twice that

CHECKS = (200, 800, 3200)  # the main run is checked after about so many draws, so as to fail early, and at the end


class CutResult(NamedTuple):
    """The PD stage's draws, by PK chain and draw, and the sweeps that each took."""

    values: ChainValues
    inner_steps: int
    doubts: list[str]


class GivenValues:
    """The PK draws, numbered chain after chain, as values of the PD stage's given parameters and effects."""

    def __init__(self, pk: Draws, target: Target, start: Start, rng: np.random.Generator) -> None:
        """The PD stage's own parameters are filled in from ``start``."""
        self._problem = target.problem
        self._rng = rng
        n_chains, n_draws = pk.values.theta.shape[:2]
        self.count = n_chains * n_draws

        theta, omega_values, _ = target.start(start)
        self._theta = np.tile(theta, (self.count, 1))
        self._omega_values = np.tile(omega_values, (self.count, 1))
        given = {name: values.ravel() for name, values in pk.estimated().items() if name not in target.names}
        for k, c in enumerate(target.parameters.free):
            if c.name in given:
                self._theta[:, k] = given[c.name]
        for k, name in enumerate(target.omega_names):
            if name in given:
                self._omega_values[:, k] = given[name]

        # The arrays below have the shape (subjects, effects) of the PD stage's eta.
        self._pk_eta = pk.values.eta.reshape(self.count, -1)
        self._source = effect_sources(pk.problem, target.problem, len(pk.problem.model.levels))
        is_given = np.ones(self._source.shape, bool)
        is_given[:, target.omega.effects] = False
        self._is_from_pk = is_given & (self._source >= 0)
        self._is_from_population = is_given & (self._source < 0)  # as for a subject without PK data

    def at(self, draws: NDArray) -> tuple[NDArray, NDArray, NDArray]:
        """theta, the Omega values and eta, with one of these PK draws for each chain."""
        omega_values = self._omega_values[draws]
        eta = np.zeros((len(draws), *self._source.shape))
        eta[:, self._is_from_pk] = self._pk_eta[draws][:, self._source[self._is_from_pk]]
        if self._is_from_population.any():
            for chain in range(len(draws)):
                drawn = population_effects(self._problem, omega_values[chain], self._rng)
                eta[chain, self._is_from_population] = drawn[self._is_from_population]
        return self._theta[draws], omega_values, eta


class PDStage:
    """A sampler of the PD stage whose chains are handed one PK draw after another."""

    def __init__(self, sampler: Sampler, given: GivenValues) -> None:
        self._sampler = sampler
        self._given = given
        self._follows = True  # the posterior, as it moves with the PK draw
        self._follows_by_own_metric = False  # each chain's information where it is, and not the mean of all
        self._sweeps_by_own_metric = False

    def warm_up(self, points: Sequence[Point], draws: NDArray, sweeps: int, advance: Callable[[], None]) -> None:
        """Start each chain at its point and its PK draw, and tune the moves to PK draws at random."""
        sampler = self._sampler
        sampler.start_at(points)
        sampler.set_given(*self._given.at(draws))
        sampler.chains.current.eta[:] = 0
        climb(sampler)
        self._sweeps_by_own_metric = self._metrics_differ()
        # Without a random effect's normal density, a tail may flatten, as when a parameter on the log scale nears
        # zero. The force there is small, and only the information at that place shows how far out a chain is.
        self._follows_by_own_metric = self._sweeps_by_own_metric or sampler.target.has_unpaired
        disperse(sampler)
        tune(sampler, sweeps, advance, self.set_random_pk_draws)

    def _metrics_differ(self) -> bool:
        """Whether the chains, each at the mode for its own PK draw, would be served badly by their mean information."""
        sampler = self._sampler

        def factors() -> tuple[NDArray, NDArray]:
            sampler.scoring.measure()
            return np.tril(sampler.coefficient_move.mass_factor), np.tril(sampler.metric.eta_factor)

        sampler.set_metric(sampler.information())
        shared = factors()
        sampler.set_metric_by_chain()
        of_coefficients, of_subjects = map(_differs, shared, factors())
        if sampler.target.likelihood_has_given:
            return bool(of_coefficients.any() or of_subjects.mean() > OUTLYING_SUBJECTS)
        # Otherwise a PK draw changes a subject's information only through the residual parameters. Any other difference
        # is between places that each chain will visit, and the mean serves those best.
        residual = sampler.chains.current.coefficients[:, sampler.target.n_fixed :]
        return bool(of_coefficients.any() or np.any(np.ptp(residual, axis=0) > math.log(SAME_METRIC)))

    def imitate_winbugs(self) -> None:
        """From now on, make only such moves as a Gibbs sampler makes."""
        self._follows = False
        self._sampler.drop_joint_moves()

    def set_pk_draws(self, draws: NDArray) -> None:
        """Give each chain the PK draw with this number, and take it to its place in the posterior given that draw."""
        sampler = self._sampler
        sampler.sweeps_made = 0
        by_own_metric = self._follows and self._follows_by_own_metric
        usual_information = sampler.metric.information
        if by_own_metric:
            sampler.chains.refresh()
            sampler.scoring.renew_metric()
        _, place = sampler.scoring.measure()
        sampler.set_given(*self._given.at(draws))
        if sampler.target.likelihood_has_given:
            sampler.chains.refresh()
            sampler.chains.refuse_failure("in the PD stage, at a draw of the PK parameters")
        sampler.omega_move.update(draw=False)
        if self._follows:
            place = np.clip(place, -FURTHEST_PLACE, FURTHEST_PLACE)
            sampler.scoring.approach(place, FOLLOWING_TOLERANCE, MAX_FOLLOWING_STEPS, renew_metric=by_own_metric)
        if by_own_metric and not self._sweeps_by_own_metric:
            sampler.metric.information = usual_information
            factor_eta_precisions(sampler.metric)

    def set_random_pk_draws(self) -> None:
        """Give each chain a PK draw at random."""
        self.set_pk_draws(self._sampler.rng.integers(self._given.count, size=self._sampler.chains.n_chains))

    def _monitored(self, position: ChainValues) -> NDArray:
        """The quantities that must settle, along the last axis: the sampled parameters (SDs as logs), and deviances."""
        target = self._sampler.target
        sampled = np.flatnonzero(target.omega.is_sampled)
        omega_values = position.omega_values[..., sampled]
        omega_values = np.where(target.omega.is_sd[sampled], np.log(omega_values), omega_values)
        return np.concatenate([position.theta[..., target.coefficients], omega_values, position.deviance], axis=-1)

    # The pilot

    def pilot(self) -> Pilot:
        """Hold some PK draws, each for long enough to see how quickly the chains move."""
        n_sweeps = PILOT_SWEEPS
        while True:
            pilot = Pilot.of(self._pilot_paths(n_sweeps))
            needed = PILOT_TIME_CONSTANTS * pilot.time_constants.max()
            if needed <= n_sweeps or n_sweeps >= MAX_INNER_STEPS:
                return pilot
            n_sweeps = min(int(2 * needed), MAX_INNER_STEPS)

    def _pilot_paths(self, n_sweeps: int) -> NDArray:
        """The monitored quantities on arrival at a PK draw and after each sweep: (1 + sweeps, PK draws, quantities)."""
        sampler = self._sampler
        paths = []
        for _ in range(math.ceil(PILOT_PK_DRAWS / sampler.chains.n_chains)):
            self.set_random_pk_draws()
            path = [self._monitored(sampler.position())]
            for _ in range(n_sweeps):
                sampler.sweep()
                path.append(self._monitored(sampler.position()))
            paths.append(path)
        return np.concatenate(paths, axis=1)

    # The main run

    def run(
        self, schedule: NDArray, inner_steps: int, pilot: Pilot, may_give_up: bool, advance: Callable[[int], None]
    ) -> tuple[ChainValues | None, bool]:
        """A PD draw for each PK draw in ``schedule``, which has a row for each chain; and whether they had settled.

        If it ``may_give_up`` and an early check fails, there are no draws.
        """
        sampler = self._sampler
        n_chains = len(schedule)
        check_after = [math.ceil(count / n_chains) for count in CHECKS]
        half_way: list[NDArray] = []
        final: list[ChainValues] = []

        def has_settled() -> bool:
            return not pilot.is_still_moving(
                np.stack(half_way, axis=1), self._monitored(ChainValues.stacked(final)), inner_steps
            )

        for draws in schedule.T:
            self.set_pk_draws(draws)
            for step in range(1, inner_steps + 1):
                sampler.sweep()
                if step == math.ceil(inner_steps / 2):
                    half_way.append(self._monitored(sampler.position()))
            final.append(sampler.position())
            advance(n_chains)
            if may_give_up and len(final) in check_after and not has_settled():
                return None, False
        return ChainValues.stacked(final), has_settled()


def _differs(first: NDArray, second: NDArray) -> NDArray:
    """For pairs of Cholesky factors of a precision: whether any direction's SDs differ by more than SAME_METRIC."""
    if not (np.isfinite(first).all() and np.isfinite(second).all()):
        return np.ones(len(first), bool)
    ratios = np.linalg.svdvals(np.linalg.pinv(first) @ second)
    return np.any(np.abs(np.log(ratios)) > math.log(SAME_METRIC), axis=1)


def _schedule(settings: SamplingSettings, n_subjects: int, may_split: bool) -> NDArray:
    """The numbers of the PK draws that each PD chain takes in turn: (PD chains, draws for each).

    Each PK chain is cut into stretches of equal length. The last is filled out by repeating the chain's last draw.
    """
    n_stretches = 1
    if may_split:
        wanted = SUBJECTS_PER_SOLVE // (settings.chains * n_subjects)
        fewest = math.ceil(MIN_PD_CHAINS / settings.chains)
        n_stretches = max(min(wanted, settings.draws // MIN_DRAWS_PER_CHAIN), fewest)
    length = math.ceil(settings.draws / n_stretches)
    within_chain = np.minimum(np.arange(n_stretches * length), settings.draws - 1)
    first_of_chain = settings.draws * np.arange(settings.chains)
    return (first_of_chain[:, None] + within_chain).reshape(-1, length)


def _by_pk_chain(values: ChainValues, settings: SamplingSettings) -> ChainValues:
    """Join the stretches of ``_schedule`` again, and drop the repeats."""
    joined = []
    for part in values:
        n_pd_chains, length, *rest = part.shape
        with_repeats = part.reshape(settings.chains, n_pd_chains // settings.chains * length, *rest)
        joined.append(with_repeats[:, : settings.draws])
    return ChainValues(*joined)


def sample_cut(
    target: Target,
    pk: Draws,
    start: Start,
    own_starts: Sequence[Start] | None,
    settings: SamplingSettings,
    inner_steps: int | None,
    rng: np.random.Generator,
) -> CutResult:
    """Sample the PD stage at each PK draw, with so many ``inner_steps``, or with None as many as it needs.

    ``start`` suits the first PK draw, and ``own_starts`` has any changes to it for each PK chain. One inner step
    imitates WinBUGS, with one PD chain for each PK chain.
    """
    as_winbugs = inner_steps == 1
    schedule = _schedule(settings, target.problem.n_subjects, may_split=not as_winbugs)
    n_stretches = len(schedule) // settings.chains
    given = GivenValues(pk, target, start, rng)
    _, _, (first_eta,) = given.at(np.zeros(1, int))
    points, doubts = chain_starts(target, start, own_starts, settings.chains, settings.numerics, rng, first_eta)

    stage = PDStage(Sampler(target, len(schedule), settings.numerics, rng), given)
    sweeps = max(settings.warmup // n_stretches, min(settings.warmup, MIN_WARMUP))
    with Progress("PD stage, warm-up", " sweeps", sweeps, settings.progress) as bar:
        stage.warm_up([point for point in points for _ in range(n_stretches)], schedule[:, 0], sweeps, bar.advance)
    pilot = stage.pilot()
    if as_winbugs:
        stage.imitate_winbugs()

    steps = inner_steps or pilot.inner_steps()
    while True:
        may_double = inner_steps is None and steps < MAX_INNER_STEPS
        with Progress(f"PD stage, {steps} sweeps each", " draws", schedule.size, settings.progress) as bar:
            values, has_settled = stage.run(schedule, steps, pilot, may_double, bar.advance)
        if values is not None and (has_settled or not may_double):
            break
        steps = min(2 * steps, MAX_INNER_STEPS)
    is_far_too_few = 2 * steps < pilot.inner_steps() or pilot.inner_steps() == MAX_INNER_STEPS
    if not as_winbugs and (is_far_too_few or not has_settled):
        doubts.append(
            f"{steps} sweeps of the PD stage do not forget the PK draw before, so this is not yet the cut "
            "distribution. Raise inner_steps, or give priors to what the data cannot determine."
        )
    return CutResult(_by_pk_chain(values, settings), steps, doubts)
