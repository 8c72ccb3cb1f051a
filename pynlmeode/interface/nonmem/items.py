"""The items that a table can show: data, the code's variables, ETAs, and NONMEM's predictions and residuals.

The residuals are worked out from the code's own Y, since those with interaction depend on how it is split among EPSs.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pynlmeode.errors import DataWarning, warn
from pynlmeode.interface.nonmem.code.translation import Translation
from pynlmeode.interface.nonmem.data import DataSet
from pynlmeode.interface.nonmem.declarations import Values
from pynlmeode.interface.nonmem.table_records import TableRequest
from pynlmeode.model.covariance import cholesky
from pynlmeode.results.fit import Fit
from pynlmeode.results.residuals import by_subject
from pynlmeode.studies.checks.discrepancies import npd_and_npde

_ETA_STEP = 3e-4  # of an ETA's SD, in central differences
_LARGEST_ETA_STEP = 3e-4
# Non-conditional or conditional; of the population or the individual; the quantity; with interaction.
_DIAGNOSTIC = re.compile(r"([NC]?)(I?)(PRED|RES|WRES)(I?)")
_POPULATION = ("PRED", "RES", "WRES")
_OTHER_NAMES = {"IPRD": "NIPRED", "IRS": "NIRES", "IWRS": "NIWRES"}
_SIMULATED = ("NPDE", "NPD", "EPRED", "ERES", "EWRES", "ECWRES")
MOST_SIMULATED = 50_000_000  # values at once, for those items
_NOT_COMPUTED = ("EIPRED", "EIRES", "EIWRES")
BY_SIMULATION = (*_SIMULATED, *_NOT_COMPUTED)
_ETA = re.compile(r"ETA\((\d{1,4})\)|ETA?(\d{1,4})")
_SLOPE = re.compile(r"(G|HH?)(\d{1,3})1")


def item_named(label: str, dataset: DataSet, translation: Translation, values: Values) -> str | None:
    """The item that a label of ``$TABLE`` names; None if there is none."""
    name = translation.replaced(label).upper()
    name = dataset.synonyms.get(name, name)
    if name in dataset.frame or name in translation.variables or name in ("OBJI", *BY_SIMULATION):
        return name
    if eta := _ETA.fullmatch(name):
        number = int(eta[1] or eta[2])
        return f"ETA({number})" if 1 <= number <= len(values.omega) else None
    if slope := _SLOPE.fullmatch(name):
        letter, number = slope[1][0], int(slope[2])
        return f"{letter}{number}1" if 1 <= number <= len(values.omega if letter == "G" else values.sigma) else None
    if name in _OTHER_NAMES:
        return _OTHER_NAMES[name]
    # A bare IPRED, IRES or IWRES is only ever the code's own.
    return name if _DIAGNOSTIC.fullmatch(name) and name not in ("IPRED", "IRES", "IWRES") else None


@dataclass(frozen=True, eq=False)
class Draws:
    """A simulation's random numbers: ``eta`` and ``classes`` by individual, and ``eps`` by record."""

    eta: NDArray
    eps: NDArray
    classes: NDArray | None
    replicate: int  # from 1


class _Expansion(NamedTuple):
    """Y = f + H eps to first order round ``eta``, by record. G and ``h_slopes`` are the slopes of f and H in eta."""

    eta: NDArray  # (records, etas)
    f: NDArray
    h: NDArray  # (records, epsilons)
    g: NDArray  # (records, etas)
    h_slopes: NDArray  # (records, epsilons, etas)


class _Simulated(NamedTuple):
    """Draws of the ETAs and EPSs, for the Monte Carlo diagnostics."""

    f: NDArray  # (records, draws): Y without its EPSs
    noise: NDArray  # (records, epsilons): the root mean square of what each independent EPS adds to it
    ranks: NDArray  # (records, 2): NPD and NPDE


class TableItems:
    """Every item's value on each record, at these parameter ``values``.

    fit: one at the values, which has the individuals' modes; None if nothing was estimated.
    posthoc: whether the code's variables and the ETAs are at the modes, and not at 0.
    objectives, classes: each individual's share of the objective, and its class under ``$MIX``.
    draws: after a simulation alone, what was drawn, which then stands for the modes.
    """

    def __init__(
        self,
        dataset: DataSet,
        translation: Translation,
        values: Values,
        *,
        fit: Fit | None = None,
        interaction: bool = False,
        posthoc: bool = False,
        objectives: NDArray | None = None,
        classes: NDArray | None = None,
        draws: Draws | None = None,
    ) -> None:
        self._dataset = dataset
        self._translation = translation
        self._values = values
        self._omega, self._sigma = covariances_of(translation, values)
        self._fit = fit
        self._interaction = interaction
        self._objectives = objectives
        self._draws = draws
        self._zeros = np.zeros((dataset.individuals[-1] + 1, len(values.omega)))
        self.modes = translation.modes(fit)[0] if fit else self._zeros
        self._eta = draws.eta if draws else self.modes if posthoc else self._zeros
        self._classes = draws.classes if draws else classes
        self._simulations: dict[tuple[int, int], _Simulated] = {}  # by their number and their seed
        self._dv = dataset.frame["DV"].to_numpy()
        self._is_observed = np.asarray(dataset.frame.get("MDV", 0 * self._dv)) % 100 == 0

    def table(self, request: TableRequest) -> pd.DataFrame:
        """The table that a ``$TABLE`` record asks for, under its labels. Its index counts the data's records."""
        names = [*(column.item for column in request.columns), *request.sorted_by, *request.excluded_by]
        items = self.columns(names, request)
        individuals = self._dataset.individuals
        kept = np.ones(len(items), bool)
        if request.first_only or request.last_only:
            kept = (np.diff(individuals, prepend=-1) != 0) & request.first_only
            kept |= (np.diff(individuals, append=-1) != 0) & request.last_only
        items = items[kept & ~items[list(request.excluded_by)].any(axis=1)]
        items = items.sort_values(list(request.sorted_by), kind="stable")
        return items[[column.item for column in request.columns]].set_axis([c.label for c in request.columns], axis=1)

    def columns(self, names: list[str], request: TableRequest) -> pd.DataFrame:
        """A column for each of these items."""
        names = list(dict.fromkeys(names))
        frame = self._dataset.frame
        of_code = [name for name in names if name in self._translation.variables and name not in frame]
        draws = self._draws
        options = {"eps": draws.eps, "simulating": True, "replicate": draws.replicate} if draws else {}
        found = dict(self._code(of_code, self._eta, **options).items()) if of_code else {}
        with np.errstate(all="ignore"):
            return pd.DataFrame({n: np.asarray(found[n] if n in found else self._item(n, request)) for n in names})

    def follows_eta(self, item: str) -> bool:
        """Whether the item may depend on the individuals' ETAs."""
        is_of_population = item not in self._translation.variables and item.removeprefix("N").startswith(_POPULATION)
        return not (item in self._dataset.frame or is_of_population)

    def spread(self, item: str) -> float | None:
        """The SD of an item that is an ETA."""
        eta = _ETA.fullmatch(item) if item not in (*self._dataset.frame, *self._translation.variables) else None
        return float(np.sqrt(np.diag(self._omega))[int(eta[1]) - 1]) if eta else None

    def _code(self, names: list[str], eta: NDArray, **options: Any) -> pd.DataFrame:
        return self._translation.table(names, self._values, eta=eta, classes=self._classes, **options)

    def _item(self, name: str, request: TableRequest) -> NDArray:
        frame = self._dataset.frame
        individuals = self._dataset.individuals
        if name in frame:
            return frame[name].to_numpy()
        if eta := _ETA.fullmatch(name):
            return self._eta[individuals, int(eta[1]) - 1]
        if slope := _SLOPE.fullmatch(name):
            return (self._at_modes.g if slope[1] == "G" else self._at_modes.h)[:, int(slope[2]) - 1]
        if name == "OBJI":
            return np.zeros(len(frame)) if self._objectives is None else self._objectives[individuals]
        if name in BY_SIMULATION:
            return self._simulated(name, request)
        return self._diagnostic(name, request.by_cholesky)

    # Predictions and residuals

    def _with_h(self, eta: NDArray) -> NDArray:
        """(records, 1 + epsilons): Y, and then its slopes H in the EPSs."""
        return self._code(["Y", *(f"H{k + 1}1" for k in range(len(self._sigma)))], eta).to_numpy()

    def _expand(self, eta: NDArray) -> _Expansion:
        at_eta = self._with_h(eta)
        slopes = np.zeros((*at_eta.shape, eta.shape[1]))
        sd = np.sqrt(np.diag(self._omega))
        for k in np.flatnonzero(sd):
            shift = min(_ETA_STEP * sd[k], _LARGEST_ETA_STEP) * np.eye(len(sd))[k]
            slopes[:, :, k] = (self._with_h(eta + shift) - self._with_h(eta - shift)) / (2 * shift[k])
        return _Expansion(eta[self._dataset.individuals], at_eta[:, 0], at_eta[:, 1:], slopes[:, 0], slopes[:, 1:])

    @cached_property
    def _at_zero(self) -> _Expansion:
        return self._expand(self._zeros)

    @cached_property
    def _at_modes(self) -> _Expansion:
        """Without POSTHOC, the first-order method has no modes. Its CWRES is then WRES, and its CIPRED is PRED."""
        return self._at_zero if self._eta is self._zeros else self._expand(self._eta)

    @cached_property
    def _population(self) -> NDArray:
        return self._with_h(self._zeros)

    @cached_property
    def _flags(self) -> pd.DataFrame:
        return self._code(["F_FLAG", "MDVRES"], self.modes)

    @cached_property
    def _has_residual(self) -> NDArray:
        """As in NONMEM, an individual with a likelihood among its observations has none, unless MDVRES excuses it."""
        counts = self._is_observed & (self._flags["MDVRES"].to_numpy() == 0)
        is_likelihood = counts & (self._flags["F_FLAG"].to_numpy() != 0)
        individuals = self._dataset.individuals
        return counts & ~np.isin(individuals, individuals[is_likelihood])

    def _diagnostic(self, name: str, by_cholesky: bool) -> NDArray:
        """One of PRED, RES and WRES, or of their kin such as CPRED, CIRES and CWRESI."""
        found = _DIAGNOSTIC.fullmatch(name)
        assert found is not None
        is_conditional = found[1] == "C"
        is_individual = bool(found[2])
        if not is_conditional:
            prediction = self._population[:, 0]
        elif is_individual:
            prediction = self._at_modes.f
        else:
            prediction = self._at_modes.f - np.sum(self._at_modes.g * self._at_modes.eta, axis=1)
        if found[3] == "PRED":
            return prediction
        residuals = np.where(self._has_residual, self._dv - prediction, 0.0)
        if found[3] == "RES":
            return residuals
        if self._fit is None or not self._has_residual.any():
            return np.zeros(len(residuals))

        at = self._at_modes if is_conditional else self._at_zero
        with_interaction = bool(found[4]) or (name == "WRES" and self._interaction)
        if with_interaction and not is_individual:  # H eps, with H to first order in eta
            at_zero = at.h - np.einsum("rke,re->rk", at.h_slopes, at.eta)
            parts = np.concatenate([at_zero[:, :, None], at.h_slopes @ root_of(self._omega)], axis=2)
        else:
            parts = (at.h if self._interaction or with_interaction else self._population[:, 1:])[:, :, None]
        noise = np.einsum("rkp,kl->rpl", parts, root_of(self._sigma)).reshape(len(residuals), -1)
        loadings = at.g @ root_of(self._omega)
        return self._weighted(residuals, 0 * loadings if is_individual else loadings, noise, by_cholesky)

    def _weighted(self, residuals: NDArray, loadings: NDArray, noise: NDArray, by_cholesky: bool) -> NDArray:
        """C^(-1/2) residuals, where C = loadings loadings', plus noise noise' among the records that share their L2."""
        rows = np.flatnonzero(self._has_residual)
        individuals = self._dataset.individuals[rows]
        is_usable = np.isfinite(np.c_[residuals, loadings, noise][rows]).all(axis=1)
        weighted = np.where(self._has_residual, np.nan, 0.0)
        rows = rows[~np.isin(individuals, individuals[~is_usable])]
        individuals = self._dataset.individuals[rows]
        groups = self._dataset.level_two_groups[rows]
        if not len(rows):
            return weighted
        if np.diff(groups).all() and not by_cholesky:
            sd = np.linalg.norm(noise[rows], axis=1)
            weighted[rows] = by_subject(residuals[rows], loadings[rows], sd, individuals)
            return weighted
        for places in np.split(np.arange(len(rows)), np.flatnonzero(np.diff(individuals)) + 1):
            own = rows[places]
            shared = groups[places] == groups[places, None]
            covariance = loadings[own] @ loadings[own].T + shared * (noise[own] @ noise[own].T)
            variances, axes = np.linalg.eigh(covariance)
            if by_cholesky and variances[0] > 0:
                weighted[own] = np.linalg.solve(cholesky(covariance), residuals[own])
            else:
                weighted[own] = axes @ (residuals[own] @ axes / np.sqrt(variances))
        return weighted

    def _simulated(self, name: str, request: TableRequest) -> NDArray:
        """An item that is found by simulation. If it cannot be, it is NaN, with a warning."""
        if self._fit is None:
            return np.zeros(len(self._dv))
        longest = np.bincount(self._dataset.individuals, self._has_residual).max()
        key = max(request.samples, 2 * int(longest)), request.seed  # fewer could not decorrelate an individual's values
        if name in _NOT_COMPUTED or key[0] * len(self._dv) > MOST_SIMULATED:
            remedy = (
                "Ask for CIPREDI or CIWRESI." if name in _NOT_COMPUTED else "It takes too many values: use pn.npde."
            )
            warn(f"Line {request.line}: {name} is not computed, and is NaN in the table. {remedy}", DataWarning)
            return np.full(len(self._dv), np.nan)
        if key not in self._simulations:
            self._simulations[key] = self._simulate(*key)
        f, noise, ranks = self._simulations[key]
        if name in ("NPD", "NPDE"):
            return ranks[:, int(name == "NPDE")]
        mean = f.mean(axis=1)
        residuals = np.where(self._has_residual, self._dv - mean, 0.0)
        if name in ("EPRED", "ERES"):
            return mean if name == "EPRED" else residuals
        if name == "ECWRES":  # without interaction
            noise = self._population[:, 1:] @ root_of(self._sigma)
        return self._weighted(residuals, (f - mean[:, None]) / np.sqrt(f.shape[1]), noise, request.by_cholesky)

    def _simulate(self, count: int, seed: int) -> _Simulated:
        rng = np.random.default_rng(seed)
        groups = self._dataset.level_two_groups
        omega_root, sigma_root = root_of(self._omega), root_of(self._sigma)
        f = np.empty((len(groups), count))
        y = np.empty_like(f)
        squares = np.zeros((len(groups), len(sigma_root)))
        for k in range(count):
            at_eta = self._with_h(rng.standard_normal(self._zeros.shape) @ omega_root.T)
            noise = at_eta[:, 1:] @ sigma_root
            f[:, k] = at_eta[:, 0]
            y[:, k] = f[:, k] + np.sum(noise * rng.standard_normal((groups[-1] + 1, len(sigma_root)))[groups], axis=1)
            squares += noise**2 / count

        individuals = self._dataset.individuals
        failed = individuals[self._has_residual & ~np.isfinite(y).all(axis=1)]
        rows = np.flatnonzero(self._has_residual & ~np.isin(individuals, failed))
        ranks = np.where(self._has_residual[:, None], np.full(2, np.nan), 0.0)
        if len(rows):
            ranks[rows] = npd_and_npde(np.vstack([self._dv[rows], y[rows].T]), individuals[rows], rng)
        return _Simulated(f, np.copysign(np.sqrt(squares), self._population[:, 1:] @ sigma_root), ranks)

    def individual_objective(self, eta: NDArray) -> NDArray:
        """-2 log p(data, eta) for each individual, less constants: what the search for its mode minimises."""
        at_eta = self._with_h(eta)
        y = at_eta[:, 0]
        noise = (at_eta if self._interaction else self._population)[:, 1:] @ root_of(self._sigma)
        flag = self._code(["F_FLAG"], eta)["F_FLAG"].to_numpy()
        counts = np.asarray(self._dataset.frame.get("MDV", 0 * y)) == 0
        with np.errstate(all="ignore"):
            variance = np.sum(noise**2, axis=1)
            normal = np.log(variance) + (self._dv - y) ** 2 / variance
            terms = np.where(counts, np.select([flag == 1, flag == 2], [-2 * np.log(y), y], normal), 0.0)
        groups = np.where(counts & (flag == 0), self._dataset.level_two_groups, -1)
        for group in np.flatnonzero(np.bincount(groups + 1)[1:] > 1):
            own = np.flatnonzero(groups == group)
            covariance = noise[own] @ noise[own].T
            residuals = (self._dv - y)[own]
            total = np.linalg.slogdet(covariance)[1] + residuals @ np.linalg.solve(covariance, residuals)
            terms[own] = total / len(own)
        prior = np.sum(eta @ np.linalg.pinv(self._omega, rtol=1e-15, hermitian=True) * eta, axis=1)
        return np.bincount(self._dataset.individuals, terms) + prior


def covariances_of(translation: Translation, values: Values) -> tuple[NDArray, NDArray]:
    """Of the individuals' effects, and of the residual errors. For a single subject's data, OMEGA is the second."""
    is_single_subject = not len(values.sigma) and not any(translation.etas) and bool(translation.omegas)
    return (0 * values.omega, values.omega) if is_single_subject else (values.omega, values.sigma)


def root_of(covariance: NDArray) -> NDArray:
    """L with L L' = covariance, which may be singular."""
    root = np.zeros_like(covariance)
    varying = np.ix_(*[np.diag(covariance) > 0] * 2)
    root[varying] = cholesky(covariance[varying])
    return root
