"""Non-centred updates of the random effects' covariance: the effects are carried along with it.

Where the data says little about the effects, they and their covariance hold each other in place, and centred updates
crawl. Alternating the two kinds mixes well either way (Yu and Meng 2011). Each proposal takes the replicas' SDs and
correlations and their eta, and gives new ones and the log Jacobian in log SDs and inverse tanh correlations.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pynlmeode.estimators.mcmc.target import Target

Proposal = tuple[NDArray, NDArray, NDArray]


@dataclass
class Stretch:
    """Scale the SDs in ``values`` with their ``effects``. The other effects ``lean`` to make up for it."""

    values: NDArray
    effects: NDArray
    lean: NDArray
    step: float
    accepted: float = 0.0

    def propose(self, spreads: NDArray, eta: NDArray, rng: np.random.Generator) -> Proposal:
        change = self.step * rng.standard_normal(len(eta)) * rng.lognormal(0, 0.5, len(eta))
        spreads[:, self.values] *= np.exp(change)[:, None]
        shift = np.einsum("rnk,nqk->rnq", eta[:, :, self.effects], self.lean) * np.expm1(change)[:, None, None]
        return spreads, eta + shift, change * eta.shape[1] * len(self.effects)


def _covariances(spreads: NDArray, entries: NDArray) -> NDArray:
    sd = spreads[:, np.diag(entries)]
    return np.where(np.eye(len(entries)), 1, spreads[:, entries]) * sd[:, :, None] * sd[:, None]


@dataclass
class Regression:
    """A block's last effect is b' (the others) + s u. Move b and log(s), with the others and u as they are."""

    entries: NDArray
    slots: NDArray  # by copy of the block
    sizes: tuple[float, float]  # of a step in b, relative to the others' spread, and in log(s)
    step: float = 1.0
    accepted: float = 0.0

    def _log_volume(self, spreads: NDArray) -> NDArray:
        """Of the covariances that change, over that of their log SD and inverse tanh correlations."""
        row = spreads[:, self.entries[-1]]
        return (len(self.entries) + 1) * np.log(row[:, -1]) + np.log1p(-(row[:, :-1] ** 2)).sum(axis=1)

    def propose(self, spreads: NDArray, eta: NDArray, rng: np.random.Generator) -> Proposal:
        root, before = np.linalg.cholesky(_covariances(spreads, self.entries)), self._log_volume(spreads)
        u = np.einsum("rab,rncb->rnca", np.linalg.inv(root), eta[:, :, self.slots])
        noise = self.step * rng.standard_normal(root.shape[:2]) * rng.lognormal(0, 0.5, (len(eta), 1))
        change = self.sizes[1] * noise[:, -1]
        row = np.c_[root[:, -1, :-1] + self.sizes[0] * noise[:, :-1], root[:, -1, -1] * np.exp(change)]
        eta = eta.copy()
        eta[:, :, self.slots[:, -1]] = np.einsum("ra,rnca->rnc", row, u)
        sd = np.linalg.norm(row, axis=1, keepdims=True)
        correlations = np.einsum("rab,rb->ra", root[:, :-1], row) / (sd * spreads[:, np.diag(self.entries)[:-1]])
        spreads[:, self.entries[-1]] = np.c_[correlations, sd]
        return spreads, eta, change * (2 + eta.shape[1] * len(self.slots)) + before - self._log_volume(spreads)


def useful_moves(target: Target, fisher: NDArray, precision: NDArray, spreads: NDArray) -> list[Stretch | Regression]:
    """Those for which, at the low end of a spread's range, the data says less about it than the effects do."""
    n, q, tables = len(fisher), len(target.effects), target.tables
    found: list[Stretch | Regression] = []
    for k in np.intersect1d(np.flatnonzero(tables["block"] >= 0), target.sd_of):
        values = np.flatnonzero(tables["leader"] == k)
        scaled = np.isin(target.sd_of[target.effects], values)
        own, rest = np.flatnonzero(scaled), np.flatnonzero(~scaled)
        lean, total = np.zeros((n, q, len(own))), (fisher[:, :q, :q] + precision)[:, rest]
        lean[:, own] = np.eye(len(own))
        lean[:, rest] = -np.linalg.solve(total[:, :, rest], fisher[:, rest][:, :, own])
        low, usual = np.quantile(spreads[:, k] ** 2, [0.1, 0.5]) * np.sum(fisher[:, :q][:, :, own] * lean)
        # An inverse Wishart keeps SDs away from zero, and its centred update is the longer one.
        if low < (0.5 if tables["df"][tables["block"][k]] else 2) * n * len(own):
            found.append(Stretch(values, own, lean, 2.4 / math.sqrt(usual + 2)))
    for b, size in enumerate(tables["size"]):
        entries, slots = tables["entries"][b, :size, :size], tables["slots"][b, : tables["copies"][b], :size]
        if tables["df"][b] or not tables["whole"][b]:
            continue
        residuals = 1 / np.diagonal(np.linalg.inv(_covariances(spreads, entries)), axis1=1, axis2=2)
        for k in range(size):
            order, information = np.roll(np.arange(size), -k - 1), fisher[:, slots[:, k], slots[:, k]].sum()
            if (low := np.quantile(residuals[:, k], 0.1) * information) < 2 * n * len(slots):
                whole = np.median(spreads[:, entries[k, k]])
                sizes = 1.5 / math.sqrt(size * (information + whole**-2)), 1.5 / math.sqrt(low + 2)
                found.append(Regression(entries[np.ix_(order, order)], slots[:, order], sizes))
    return found
