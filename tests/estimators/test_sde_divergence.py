"""A wandering absorption rate, for which the extended Kalman filter diverges at many subjects' eta = 0.

With too high a clearance, a subject's late samples need more drug than was dosed. The oracle is a particle filter.
"""

import numpy as np
import pytest
from scipy.special import logsumexp

import pynlmeode as pn

DOSE = 1000
VOLUME = 20
ORAL = f"d/dt(depot) = -ka * depot\nd/dt(central) = ka * depot - CL * cp\ncp = central / {VOLUME}\n"
TWO_RATES = "ka = slow + (fast - slow) * expit(logit(share) - (fast - slow) * t)"
WANDER = "ka = exp(log_ka)\nd/dt(log_ka) = 0\nlog_ka(0) = log(ka0)\ndiffusion(log_ka) = sigma_w"
BETWEEN = {"random": pn.PdDiag("CL ~ 1"), "transform": "log", "initial_covariance": "zero"}


def study(seed=1):
    start = {"fast": 0.5, "slow": 0.02, "share": 0.33, "CL": 5, "sd(CL)": 0.2, "sigma": 0.08}
    truth = pn.Model("log(DV) ~ log(cp)", ORAL + TWO_RATES, start=start, **BETWEEN)
    times = [0.5, 1, 2, 3, 4, 6, 8, 12, 16, 24, 36, 48, 72, 96]
    return pn.simulate(truth, pn.regimen(DOSE, times, subjects=24), seed=seed)


def fitted(data, **start):
    return pn.fit(pn.Model("log(DV) ~ log(cp)", ORAL + WANDER, start={"CL": 5, **start}, **BETWEEN), data)


def particle_filter(samples, at, rng, particles=100_000):
    """One subject's share of the objective, and its mean eta, by the bootstrap filter (Gordon and others 1993).

    Each particle has its own eta, and the amounts are exact for a rate that is constant over each short step.
    """
    eta = rng.normal(0, at["sd(CL)"], particles)
    log_ka = np.full(particles, np.log(at["ka0"]))
    depot = np.full(particles, float(DOSE))
    central = np.zeros(particles)
    ofv = 0.0
    for gap, measured in zip(np.diff(samples.TIME, prepend=0), np.log(samples.DV), strict=True):
        ke = at["CL"] * np.exp(eta) / VOLUME
        steps = 4 + int(gap)
        h = gap / steps
        for _ in range(steps):
            move = at["sigma_w"] * np.sqrt(h) * rng.standard_normal(particles)
            ka = np.exp(log_ka + move / 2)
            log_ka = log_ka + move
            central = central * np.exp(-ke * h) + ka * depot * (np.exp(-ka * h) - np.exp(-ke * h)) / (ke - ka)
            depot = depot * np.exp(-ka * h)
        log_weights = -0.5 * ((measured - np.log(central / VOLUME)) / at["sigma"]) ** 2 - np.log(at["sigma"])
        total = logsumexp(log_weights)
        ofv -= 2 * (total - np.log(particles))
        kept = rng.choice(particles, particles, p=np.exp(log_weights - total))
        eta, log_ka, depot, central = eta[kept], log_ka[kept], depot[kept], central[kept]
    return ofv, eta.mean()


@pytest.fixture(scope="module")
def fit():
    return fitted(study(), ka0=0.2, sigma_w=0.1)


def test_another_start_and_the_estimates_themselves_give_the_same_objective(fit):
    assert fit.converged
    assert fitted(fit.data, ka0=0.15, sigma_w=0.4).ofv == pytest.approx(fit.ofv, abs=0.01)
    assert pn.fit(fit.model, fit.data, max_iter=0).ofv == pytest.approx(fit.ofv, abs=0.001)


@pytest.mark.filterwarnings("ignore:At zero")
def test_a_small_sd_that_holds_subjects_where_their_filters_diverge_is_no_optimum():
    data = study(seed=5)
    model = pn.Model("log(DV) ~ log(cp)", ORAL + WANDER, **BETWEEN | {"random": pn.PdDiag("CL + ka0 ~ 1")})
    far = pn.fit(model.update(start={"ka0": 0.05, "sigma_w": 0.05, "CL": 8}), data)
    assert far.ofv == pytest.approx(fitted(data, ka0=0.2, sigma_w=0.1).ofv, abs=0.01)
    assert far.states("filtered")["depot"].min() > 0


@pytest.mark.parametrize("subject", [3, 8, 14])
def test_subjects_with_a_low_clearance_agree_with_a_particle_filter(fit, subject):
    rows = fit.data.query("ID == @subject")
    ofv, eta = particle_filter(rows.query("EVID == 0"), fit.estimates["estimate"], np.random.default_rng(1))
    mode = fit.random_effects["ID"].at[subject, "CL"]
    # The linearisation puts it up to 2.2 lower, and the particles' noise has an SD of 0.6. A false mode is 10 higher.
    assert ofv - 4 < fit.subject_ofv[subject] < ofv + 1
    assert mode == pytest.approx(eta, abs=0.1)
    assert fit.individualize(rows).random_effects["ID"].at[subject, "CL"] == pytest.approx(mode, abs=1e-3)
