"""Bayesian sampling by Markov chain Monte Carlo.

The unknowns come in three groups:

- the *coefficients*: the p sampled fixed effects and residual parameters, each on its estimated scale;
- *eta*: each subject's q random effects, which are normal with mean 0 and covariance Omega;
- *Omega*, kept as the SDs and correlations of its blocks.

Several *chains* run side by side. Each has its own copy of the subjects, so that one call of the solver serves all.
One *sweep* (``Sampler.sweep``) makes five moves in turn, each of which leaves the posterior unchanged:

1. ``effects_move``: each subject's eta given the coefficients and Omega, by a Hamiltonian trajectory.
2. ``centred_move``: the fixed effects that are paired with a random effect (``pairing``), given each subject's own
   parameters. Eta moves the opposite way, so the likelihood is unchanged and the model need not be solved.
3. ``omega_move``: Omega given eta. This needs no solution of the model either.
4. ``noncentred``: an SD, or one effect's regression on the others, together with the eta that it scales. The warm-up
   chooses which of these moves are worth making; there may be none.
5. ``coefficient_move``: all the coefficients by a Hamiltonian trajectory, along which eta follows its conditional mean.

Moves 2 and 3 mix well when the data says much about each subject, and moves 4 and 5 when it says little. Only move 5
changes a coefficient that has no random effect. Where it is not needed, most sweeps make the cheaper
``residual_move`` in its place.

``sampling`` is the entry point. ``target`` says what is sampled and under which priors, ``chains`` holds the positions
and gets their likelihood, and ``hamiltonian`` and ``metric`` are what the trajectories share. ``chain_starts`` chooses
where the chains begin, with ``other_modes``, and ``start`` takes them from there. ``warmup`` tunes the moves; nothing
is tuned after that.
"""

from pynlmeode.estimators.mcmc.sampling import sample
from pynlmeode.model.priors import Gamma, HalfNormal, InverseWishart, Normal, Uniform
from pynlmeode.results.posterior import Posterior

__all__ = ["Gamma", "HalfNormal", "InverseWishart", "Normal", "Posterior", "Uniform", "sample"]
