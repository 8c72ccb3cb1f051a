"""``Sampler``: takes any number of draws for each subject through the joint density, and gives their ``Sums``."""

from __future__ import annotations

import math
from collections.abc import Callable
from enum import Enum, auto

import numpy as np
from numpy.typing import NDArray

from pynlmeode.backend.threads import SubjectPool
from pynlmeode.likelihood.evaluator import Evaluator
from pynlmeode.likelihood.importance.correlated import correlated_deviances
from pynlmeode.likelihood.importance.kernels import Batch, Plan, Totals, add_draws, make_draws
from pynlmeode.likelihood.importance.points import GRID, lattice, t_quantiles
from pynlmeode.likelihood.importance.proposal import LARGEST_SIZE, MAX_COMPONENTS, Proposal
from pynlmeode.likelihood.importance.transport import Moments
from pynlmeode.likelihood.joint_density import JointDensity, Loop
from pynlmeode.likelihood.terms import Terms

FIRST_ROUNDS = 8
MAX_ROUNDS = GRID // LARGEST_SIZE

# A batch has at most so many draws, to stay in the CPU's cache; and of one subject, as many as there are copies of the
# subjects. Those are as many as the second number, unless their jets would hold more numbers than the third.
BATCH_DRAWS = 1024
MAX_COPIES = 128
COPY_NUMBERS = 400_000

Visit = Callable[[NDArray, NDArray, NDArray], None]  # is given a batch's subjects, u and weights


class Wanted(Enum):
    """What is added up. The last two have all that is in those before them."""

    COMPONENTS = auto()  # the weights and moments of u, by component
    MOMENTS = auto()  # the same, by replicate
    GRADIENT = auto()
    INFORMATION = auto()


class Sums:
    """A sample of draws, and what has been added up over them. Each array begins with the axes (subjects, bins).

    A *replicate* is the lattice under one random shift. Each subject has ``rounds`` in each of its replicates.
    """

    def __init__(self, density: JointDensity, wanted: Wanted, shifts: NDArray) -> None:
        n, n_replicates, q = shifts.shape
        design = density.problem.design
        self.wanted = wanted
        self.theta = density.theta.copy()
        self.shifts = shifts
        self.rounds = np.zeros(n, np.int64)
        self.has_gradient = wanted in (Wanted.GRADIENT, Wanted.INFORMATION)
        shape = (n, MAX_COMPONENTS if wanted is Wanted.COMPONENTS else n_replicates)
        self.weight = np.zeros(shape)
        self.square = np.zeros(shape)
        n_gradient = q + len(design.theta_direction) if self.has_gradient else 0
        self.moments = Moments(
            u=np.zeros((*shape, q)),
            u_by_u=np.zeros((*shape, q, q)),
            gradient=np.zeros((*shape, n_gradient)),
            gradient_by_u=np.zeros((*shape, min(q, n_gradient), q)),
        )
        n_directions = design.n_directions if wanted is Wanted.INFORMATION else 0
        self.information = np.zeros((len(design.x), n_directions, n_directions))

    def totals(self) -> Totals:
        """The kernels' view."""
        n_bins = self.weight.size
        moments = {name: sums.reshape(n_bins, *sums.shape[2:]) for name, sums in self.moments._asdict().items()}
        information = self.information.reshape(len(self.information), self.information[0].size)
        return Totals(weight=self.weight.ravel(), square=self.square.ravel(), information=information, **moments)

    @property
    def mean_weight(self) -> NDArray:
        """Each subject's likelihood, relative to the sampler's ``usual_value``."""
        return self.weight.sum(axis=1) / (self.rounds * self.shifts.shape[1])

    @property
    def effective_draws(self) -> NDArray:
        """How many independent draws from each subject's own distribution would do as well (Kong 1992)."""
        return np.nan_to_num(self.weight.sum(axis=1) ** 2 / self.square.sum(axis=1))

    def means(self) -> Moments:
        """The weighted means over all of each subject's draws."""
        return Moments(*((sums.sum(axis=1).T / self.weight.sum(axis=1)).T for sums in self.moments))

    def means_by_bin(self) -> Moments:
        """The same in each bin, with the axes (bins, subjects, ...)."""
        return Moments(*(np.moveaxis((sums.T / self.weight.T).T, 1, 0) for sums in self.moments))


class Sampler:
    """Draws from a ``proposal``, at the theta that ``density`` has. Each draw u0 becomes ``stretch`` (u0 - ``offset``).

    Every subject has its own lattices and its own sums, so no result depends on the threads.
    """

    def __init__(self, density: JointDensity) -> None:
        self.density = density
        self.draws = 0  # so far, of all the subjects together
        problem = density.problem
        self._is_dense = problem.model.correlation is not None and not problem.markov
        n, q = density.eta.shape
        self.usual_value = np.zeros(n)
        sizes = np.diff(problem.first_output)
        self._pools = {wanted: SubjectPool(sizes, density.evaluator.numerics.threads) for wanted in Wanted}
        self._copies: dict[int, JointDensity] = {}  # by the order of their derivatives
        self._loops: dict[Wanted, Loop] = {}
        self._batches: dict[tuple[Wanted, int], Batch] = {}
        self.use(Proposal(n, q))

    def use(self, proposal: Proposal) -> None:
        """Draw from this proposal, and leave the draws where they fall."""
        n, q = self.density.eta.shape
        self.proposal = proposal
        self.stretch = np.tile(np.eye(q), (n, 1, 1))
        self.offset = np.zeros((n, q))

    def new_shifts(self, n_replicates: int, rng: np.random.Generator) -> NDArray:
        """Random shifts for the lattices of a new sample."""
        n, q = self.density.eta.shape
        return rng.integers(GRID, size=(n, n_replicates, q))

    def first_rounds(self, in_all: int) -> NDArray:
        """The rounds to begin with: in a small study, whose errors do not average out, about so many ``in_all``."""
        n = self.density.n_subjects
        return np.full(n, max(FIRST_ROUNDS, 2 ** round(math.log2(in_all / n))), np.int64)

    def rounds_for(self, draws: float) -> NDArray:
        """For each subject, the fewest rounds that give so many draws in one replicate and complete a lattice."""
        doublings = np.ceil(np.log2(np.maximum(draws / self.proposal.round_sizes, 1)))
        return np.minimum(2**doublings, MAX_ROUNDS).astype(np.int64)

    def sample(self, wanted: Wanted, shifts: NDArray, rounds: NDArray, visit: Visit | None = None) -> Sums:
        """The sums over so many rounds for each subject."""
        sums = Sums(self.density, wanted, shifts)
        self.extend(sums, rounds, visit)
        return sums

    def draws_of(self, shifts: NDArray, rounds: NDArray) -> tuple[NDArray, NDArray, NDArray, Sums]:
        """Each draw's subject, its u, and its share of that subject's weight; and their sums."""
        batches: list[tuple[NDArray, ...]] = []
        sums = self.sample(Wanted.MOMENTS, shifts, rounds, lambda *batch: batches.append(batch))
        subject, u, weight = map(np.concatenate, zip(*batches, strict=True))
        return subject, u, weight / sums.weight.sum(axis=1)[subject], sums

    def with_gradient(self) -> tuple[JointDensity, Loop]:
        """The copies of the subjects that have first derivatives, at the present theta, and the loop for those."""
        copies = self._copies_of_order(1)
        return copies, self._loop(copies, Wanted.GRADIENT)

    def extend(self, sums: Sums, rounds: NDArray, visit: Visit | None = None) -> None:
        """Add draws until each subject has had so many rounds. With ``visit``, they are made on one thread."""
        components = self.proposal.components
        per_round = self.proposal.round_sizes * sums.shifts.shape[1]
        copies = self._copies_of_order(int(sums.has_gradient))
        plan = Plan(
            components=components,
            points=lattice(copies.n_effects),
            quantiles=t_quantiles(components.degrees),
            shifts=sums.shifts,
            next_draw=sums.rounds * per_round,
            end_draw=rounds * per_round,
            by_component=sums.wanted is Wanted.COMPONENTS,
            stretch=self.stretch,
            offset=self.offset,
            root=copies.omega.root,
            usual_value=self.usual_value,
        )
        self.draws += int(np.sum(plan.end_draw - plan.next_draw))
        totals = sums.totals()
        loop = self._loop(copies, sums.wanted)

        def job(worker: int, subjects: NDArray) -> None:
            batch = self._batch(copies, sums.wanted, worker)
            batch.plan = plan
            batch.totals = totals
            batch.subjects[: len(subjects)] = subjects
            while count := make_draws(batch, len(subjects)):
                rows = batch.rows[:count]
                if self._is_dense:
                    batch.run_deviance[:] = correlated_deviances(copies)
                else:
                    loop.run(worker, copies.solve_some(worker, rows))
                add_draws(batch, count)
                if visit:
                    visit(rows % len(rounds), batch.u[:count].copy(), batch.weight[:count].copy())

        if self._is_dense or visit:
            job(0, np.arange(len(rounds)))
        else:
            self._pools[sums.wanted].run(job)
        sums.rounds[:] = rounds

    def _copies_of_order(self, order: int) -> JointDensity:
        """The joint density at the present theta, with many copies of the subjects and derivatives up to this order."""
        if order not in self._copies:
            own = self.density.evaluator
            problem = own.problem
            numbers = max(len(problem.rows), 1) * len(problem.basis(order).keys)
            copies = min(max(COPY_NUMBERS // numbers, 1), MAX_COPIES)
            evaluator = Evaluator(problem, order, own.numerics, variance=self._is_dense, copies=copies, lender=own)
            self._copies[order] = JointDensity(evaluator)
        self._copies[order].set_theta(self.density.theta)
        return self._copies[order]

    def _loop(self, copies: JointDensity, wanted: Wanted) -> Loop:
        if wanted not in self._loops:
            further = {Wanted.GRADIENT: [Terms.gradient], Wanted.INFORMATION: [Terms.gradient, Terms.information]}
            self._loops[wanted] = copies.loop(Terms.deviance, *further.get(wanted, []))
        return self._loops[wanted]

    def _batch(self, copies: JointDensity, wanted: Wanted, worker: int) -> Batch:
        if (wanted, worker) not in self._batches:
            results = self._loops[wanted].results
            n_runs = len(results["deviance"])
            q = copies.n_effects
            size = len(copies.eta) if self._is_dense else BATCH_DRAWS
            nothing = np.zeros((0, 0))
            self._batches[wanted, worker] = Batch(
                design=copies.design,
                eta=copies.eta,
                run_deviance=results["deviance"],
                run_gradient=results.get("gradient", nothing),
                run_information=results["information"].reshape(n_runs, -1) if "information" in results else nothing,
                subjects=np.zeros(copies.n_subjects, np.int64),
                rows=np.zeros(size, np.int64),
                replicate=np.zeros(size, np.int64),
                u=np.zeros((size, q)),
                weight=np.zeros(size),
                responsibility=np.zeros((size, MAX_COMPONENTS)),
                z=np.zeros(q),
                origin=np.zeros(q),
                deviation=np.zeros(q),
                gradient=np.zeros(q + len(copies.design.theta_direction)),
            )
        return self._batches[wanted, worker]
