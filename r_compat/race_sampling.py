"""Race the sampler against JAGS on the simulated midazolam study: ``python -m r_compat.race_sampling``.

Both run on one thread, with the same model and priors, and are charged for their warm-up but not for starting up.
One estimator of the effective sample size judges both, over the population's means, variances and residual SDs.
"""

from __future__ import annotations

import argparse
import math
import subprocess
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import pynlmeode as pn

PK = pn.Model(
    "log(DV) ~ log(cp)",
    equations="""
        cp = central / V1
        d/dt(central) = Q * (peripheral / V2 - cp) - CL * cp
        d/dt(peripheral) = Q * (cp - peripheral / V2)
    """,
    random="CL + Q + V1 + V2 ~ 1",
    transform="log",
    start={"CL": 0.02, "Q": 0.01, "V1": 0.2, "V2": 0.2},
)
PD = pn.Model(
    "DV ~ E0 + Emax * cp / (EC50 + cp)",
    random="E0 + Emax + EC50 ~ 1",
    transform="log",
    start={"E0": 30, "Emax": 70, "EC50": 0.1},
)
PRIORS = {
    **{f"log({name})": pn.Uniform(-10, 10) for name in (*PK.parameters, *PD.parameters)},
    "cov(CL, Q, V1, V2)": pn.InverseWishart(4, 0.16 * np.eye(4)),
    "cov(E0, Emax, EC50)": pn.InverseWishart(3, 0.12 * np.eye(3)),
    "precision(sigma)": pn.Gamma(0.001, 0.001),
}
ENOUGH = 400  # effective draws

# The two-compartment infusion in closed form. A truncated flat normal keeps the means' updates conjugate, which makes
# JAGS several times faster than dunif does. It starts near the mode: from further off, a chain can stick elsewhere.
JAGS = """
suppressMessages(library(rjags))
options <- commandArgs(TRUE)
study <- read.csv("study.csv")
doses <- study[study$EVID == 1, ]
rows <- function(kind) {
  own <- study[study$EVID == 0 & study$DVID == kind, ]
  rat <- match(own$ID, doses$ID)
  list(count = nrow(own), rat = rat, t = own$TIME, off = pmax(own$TIME - (doses$AMT / doses$RATE)[rat], 0),
       y = if (kind == 1) log(own$DV) else own$DV)
}
concentration <- function(k) gsub("#", k, "
  cp#[j] <- A[rat#[j]] * (exp(-alpha[rat#[j]] * off#[j]) - exp(-alpha[rat#[j]] * t#[j])) +
            B[rat#[j]] * (exp(-beta[rat#[j]] * off#[j]) - exp(-beta[rat#[j]] * t#[j]))")
text <- paste("model {
  for (i in 1:rats) {
    pk[i, 1:4] ~ dmnorm(mu1, W1)
    pd[i, 1:3] ~ dmnorm(mu2, W2)
    k21[i] <- exp(pk[i, 2] - pk[i, 4])
    half[i] <- (k21[i] + (exp(pk[i, 1]) + exp(pk[i, 2])) / exp(pk[i, 3])) / 2
    alpha[i] <- half[i] + sqrt(half[i]^2 - k21[i] * exp(pk[i, 1] - pk[i, 3]))
    beta[i] <- 2 * half[i] - alpha[i]
    A[i] <- rate[i] / exp(pk[i, 3]) * (alpha[i] - k21[i]) / (alpha[i] * (alpha[i] - beta[i]))
    B[i] <- rate[i] / exp(pk[i, 1]) - A[i]
    for (k in 1:3) { e[i, k] <- exp(pd[i, k]) }
  }
  for (j in 1:count1) {", concentration(1), "
    y1[j] ~ dnorm(log(cp1[j]), tau[1]) }
  for (j in 1:count2) {", concentration(2), "
    y2[j] ~ dnorm(e[rat2[j], 1] + e[rat2[j], 2] * cp2[j] / (e[rat2[j], 3] + cp2[j]), tau[2]) }
  for (k in 1:4) { mu1[k] ~ dnorm(0, 1.0E-10) T(-10, 10) }
  for (k in 1:3) { mu2[k] ~ dnorm(0, 1.0E-10) T(-10, 10) }
  for (k in 1:2) { tau[k] ~ dgamma(0.001, 0.001) }
  W1 ~ dwish(R1, 4)
  W2 ~ dwish(R2, 3)
  cov1 <- inverse(W1)
  cov2 <- inverse(W2)
  for (k in 1:4) { var1[k] <- cov1[k, k] }
  for (k in 1:3) { var2[k] <- cov2[k, k] }
}")
given <- list(rats = nrow(doses), rate = doses$RATE, R1 = diag(0.16, 4), R2 = diag(0.12, 3))
for (kind in 1:2) given <- c(given, setNames(rows(kind), paste0(names(rows(kind)), kind)))
starts <- lapply(1:2, function(chain) {
  mu1 <- log(c(0.016, 0.015, 0.15, 0.23)) + 0.1 * (chain - 1.5)
  mu2 <- log(c(27, 90, 0.1)) + 0.1 * (chain - 1.5)
  list(mu1 = mu1, mu2 = mu2, pk = t(replicate(nrow(doses), mu1)), pd = t(replicate(nrow(doses), mu2)),
       W1 = diag(10, 4), W2 = diag(10, 3), tau = c(10, 0.01), .RNG.name = "base::Mersenne-Twister", .RNG.seed = chain)
})
spent <- system.time({
  model <- jags.model(textConnection(text), given, starts, n.chains = 2, n.adapt = 6000, quiet = TRUE)
  draws <- coda.samples(model, c("mu1", "mu2", "var1", "var2", "tau"), as.integer(options[1]), thin = 10,
                        progress.bar = "none")
})
write.csv(as.matrix(draws), "draws.csv", row.names = FALSE)
cat(sum(spent[1:2]))
"""


def jags(data: pd.DataFrame, iterations: int) -> tuple[float, float]:
    """The smallest effective sample size on SIM, and the CPU seconds for it."""
    from arviz_stats.base import array_stats

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        data.to_csv(folder / "study.csv", index=False)
        (folder / "race.R").write_text(JAGS)
        done = subprocess.run(["Rscript", "race.R", str(iterations)], cwd=folder, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"The race needs R with rjags. R said:\n{done.stderr}")
        draws = pd.read_csv(folder / "draws.csv").to_numpy()
    return float(array_stats.ess(draws.T.reshape(draws.shape[1], 2, -1)).min()), float(done.stdout)


def ours(data: pd.DataFrame, approach: str, **options: Any) -> tuple[pd.Series, float]:
    """Each population parameter's effective sample size, and the CPU seconds for the whole call."""
    began = time.process_time()
    with warnings.catch_warnings(action="ignore"):
        posterior = pn.sequential.sample(PK, PD, data, approach, priors=PRIORS, seed=1, threads=1, **options)
    return posterior.summary()["ess_bulk"], time.process_time() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=100_000, help="of each of JAGS's two chains; 0 leaves it out")
    parser.add_argument("--draws", type=int, default=3000, help="of each of our four chains on SIM")
    options, data = parser.parse_args(), pn.datasets.load("midazolam")
    for approach in ("SIM", "IPP"):  # load the engine, and compile the models
        ours(data, approach, draws=4, warmup=20)
    ess, seconds = ours(data, "SIM", draws=options.draws)
    least = ess[~ess.index.str.startswith("cor(")].min()
    print(f"SIM, pynlmeode: {least:.0f} effective draws in {seconds:.1f} s, {least / seconds:.0f} a second", end="")
    print(f" ({ess.min() / seconds:.0f} counting the correlations too)")
    if options.iterations:
        theirs, spent = jags(data, options.iterations)
        print(f"SIM, JAGS: {theirs:.0f} effective draws in {spent:.1f} s, {theirs / spent:.1f} a second")
        print(
            f"Ratio {least / seconds / (theirs / spent):.1f}. JAGS needs {ENOUGH * spent / theirs:.1f} s for {ENOUGH}."
        )
    for approach in ("IPP", "PPP&D", "PPP"):
        draws = 200
        while (found := ours(data, approach, draws=draws))[0].min() < ENOUGH:
            draws = math.ceil(1.1 * draws * ENOUGH / found[0].min())
        print(f"{approach}: at least {found[0].min():.0f} effective draws of every parameter in {found[1]:.1f} s")


if __name__ == "__main__":
    main()
