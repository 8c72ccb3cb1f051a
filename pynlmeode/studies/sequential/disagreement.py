"""``conflict``: whether the PD data moves the PK parameters further than it could if both models were right.

Take some PK unknowns, with mean m and covariance V given the PK data alone, and m' and V' given both kinds of data. If
the models are right, then over repeats of the PD data the shift d = m' - m has mean 0 and covariance V - V' (the law
of total variance, as in Hausman 1978). The statistic is the squared shift in PK posterior SDs,

    Q = d' inv(V) d,   which is distributed as   sum_k w_k chi2(1),

where the weights w are the eigenvalues of I - inv(V) V'. This is exact for linear normal models. It is the normal
approximation to the check of Yu, Nott and Smith (2023), by the divergence between the two posteriors.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pynlmeode.errors import ModelError
from pynlmeode.model.transforms import Kind
from pynlmeode.results.posterior import Posterior
from pynlmeode.results.posterior_draws import Draws, effect_sources

SIGNIFICANCE = 0.05

# A shift of so many SDs in each direction is always allowed. It covers the Monte Carlo error of 200 effective draws in
# each posterior, and keeps a direction in which the PD data says nothing from seeming to be in conflict.
NEGLIGIBLE_SHIFT = 0.1
DRAWS_PER_EFFECTIVE = 2.0  # as is usual at the default thinning

_SINGULAR = 1e-10  # an eigenvalue below this share of the largest is rounding error
_NEAR_MEAN = 1e-3  # the saddlepoint formula is 0 / 0 at the mean, so it is taken so many SDs beside it


@dataclass(frozen=True, repr=False)
class Conflict:
    """The result of ``pn.sequential.conflict``.

    p: the chance of so much movement, in the population or in the subjects, if both models are right.
    tests: the ``statistic`` Q, its ``expected`` value and its ``p``; for each of those two as a whole, and for the
    most extreme parameter and subject.
    parameters: for each PK parameter, its median under the ``cut`` and in the ``joint`` fit, the ``shift`` of its mean
    in SDs under the cut, the ``sd_ratio`` of joint to cut, and its own ``p``.
    subjects: as ``tests``, for each subject's PK random effects.
    """

    p: float
    tests: pd.DataFrame
    parameters: pd.DataFrame
    subjects: pd.DataFrame

    @property
    def should_cut(self) -> bool:
        """Whether ``p`` is below 0.05."""
        return self.p < SIGNIFICANCE

    def __repr__(self) -> str:
        advice = "The two kinds of data conflict" if self.should_cut else "No conflict shows"
        text = f"{advice} (p = {self.p:.2g}): {'cut' if self.should_cut else 'the joint fit may be used'}."
        if self.parameters.empty:
            return text
        name = self.parameters["shift"].abs().idxmax()
        return f"{text} The joint fit moves {name} most, by {self.parameters['shift'][name]:+.1f} SD."


class _Shift(NamedTuple):
    statistic: float  # Q
    weights: NDArray  # w

    @classmethod
    def between(cls, cut: NDArray, joint: NDArray) -> _Shift:
        """From the draws of the same unknowns in each posterior: (draws, unknowns)."""
        sd = cut.std(axis=0)
        variances, axes = np.linalg.eigh(np.atleast_2d(np.cov(cut / sd, rowvar=False)))
        is_kept = variances > _SINGULAR * variances.max()
        whitened = (joint - cut.mean(axis=0)) / sd @ (axes[:, is_kept] / np.sqrt(variances[is_kept]))
        remaining = np.linalg.eigvalsh(np.atleast_2d(np.cov(whitened, rowvar=False)))
        # A loss of variance that is within the Monte Carlo error of a ratio of variances could not have been seen.
        unseen = np.sqrt(2 * DRAWS_PER_EFFECTIVE * (1 / len(cut) + 1 / len(joint)))
        weights = np.maximum(1 - remaining, unseen / len(remaining)) + NEGLIGIBLE_SHIFT**2
        return cls(float(np.sum(whitened.mean(axis=0) ** 2)), weights)

    def row(self) -> dict[str, float]:
        return {"statistic": self.statistic, "expected": self.weights.sum(), "p": upper_tail(*self)}


def upper_tail(statistic: float, weights: NDArray) -> float:
    """P(sum_k w_k chi2(1) > statistic), by the saddlepoint approximation (Kuonen 1999); or exactly, for one weight."""
    from scipy.optimize import brentq
    from scipy.special import chdtrc, ndtr

    if len(weights) == 1 or statistic == 0:
        return float(chdtrc(1, statistic / weights[0]))
    beside_mean = _NEAR_MEAN * np.sqrt(2 * np.sum(weights**2))
    x = statistic if abs(statistic - weights.sum()) > beside_mean else weights.sum() + beside_mean

    # The cumulant generating function is K(t) = -sum log(1 - 2 w t) / 2, and the saddlepoint solves K'(t) = x.
    lowest, highest = -len(weights) / x, 0.5 / weights.max() - 0.25 / (x + weights.max())
    t = brentq(lambda t: np.sum(weights / (1 - 2 * weights * t)) - x, lowest, highest)
    signed_root = np.sign(t) * np.sqrt(2 * t * x + np.log1p(-2 * weights * t).sum())
    standardised = t * np.sqrt(2 * np.sum((weights / (1 - 2 * weights * t)) ** 2))
    return float(ndtr(-signed_root - np.log(standardised / signed_root) / signed_root))


def conflict(*posteriors: Any) -> Conflict:
    """Test whether the PD data pulls the PK parameters further than it should, which is the reason to cut.

    If it does not, the joint fit uses all the information and does no harm. If it does, one of the models is wrong.

    Parameters
    ----------
    posteriors
        Results of ``pn.sequential.sample`` for the same models, data and priors: one by one, in a list, or in a dict.
        Among them must be a cut (IPP, PPP, PPP&D or ``influence=0``) and the joint fit (SIM or ``influence=1``).

    Returns
    -------
    Conflict
        With ``p``, ``should_cut``, and the tables ``tests``, ``parameters`` and ``subjects``.

    Examples
    --------
    >>> data = pd.DataFrame({"DVID": [1, 1, 2, 2], "DV": [0.0, 2.0, 5.0, 7.0]})
    >>> first = pn.Model("DV ~ a", fixed="a ~ 1", hold={"sigma": 1})
    >>> second = pn.Model("DV ~ a + b", fixed="b ~ 1", hold={"sigma": 1})
    >>> options = {"priors": {"b": pn.Normal(0, 0.1)}, "seed": 1, "progress": False}
    >>> both = [pn.sequential.sample(first, second, data, approach, **options) for approach in ("IPP", "SIM")]
    >>> pn.sequential.conflict(both).should_cut
    True
    """
    cut, joint = _cut_and_joint(posteriors)
    alone, together = cut.stages[0], joint.stages[0]

    in_cut, in_joint = _population(alone, alone), _population(together, alone)
    shifts = {name: _Shift.between(in_cut[[name]].to_numpy(), in_joint[[name]].to_numpy()) for name in in_cut}
    parameters = pd.DataFrame(
        {
            "cut": {name: np.median(alone.natural()[alone.names[name]]) for name in in_cut},
            "joint": {name: np.median(together.natural()[name]) for name in in_cut},
            "shift": (in_joint.mean() - in_cut.mean()) / in_cut.std(),
            "sd_ratio": in_joint.std() / in_cut.std(),
            "p": {name: upper_tail(*shift) for name, shift in shifts.items()},
        }
    )
    tests = {"population": _Shift.between(in_cut.to_numpy(), in_joint.to_numpy()).row()}
    if len(shifts) > 1:
        tests["one parameter"] = _most_extreme(list(shifts.values()))

    by_subject = _subject_shifts(alone, together)
    subjects = pd.DataFrame([shift.row() for shift in by_subject], columns=["statistic", "expected", "p"])
    if by_subject:
        subjects.index, _, _ = alone.problem.slots(0)
        statistics, weights = zip(*by_subject, strict=True)
        tests["subjects"] = _Shift(sum(statistics), np.concatenate(weights)).row()
        tests["one subject"] = _most_extreme(by_subject)
    table = pd.DataFrame(tests).T
    return Conflict(min(1.0, len(table) * float(table["p"].min())), table, parameters, subjects)  # by Bonferroni's rule


def _most_extreme(shifts: list[_Shift]) -> dict[str, float]:
    """The test with the least p, which is multiplied by their number. It finds what a sum over all would dilute."""
    row = min((shift.row() for shift in shifts), key=lambda row: row["p"])
    return row | {"p": min(1.0, len(shifts) * row["p"])}


def _cut_and_joint(given: tuple[Any, ...]) -> tuple[Posterior, Posterior]:
    if len(given) == 1 and isinstance(given[0], Mapping | list | tuple):
        given = tuple(given[0].values() if isinstance(given[0], Mapping) else given[0])
    if not all(isinstance(one, Posterior) and one.approach for one in given):
        raise ModelError("conflict takes results of pn.sequential.sample.")
    cuts = [one for one in given if len(one.stages) > 1 and not one.influence]
    joints = [one for one in given if len(one.stages) == 1]
    if not (cuts and joints):
        raise ModelError('conflict compares a cut with the joint fit. Give the posteriors by "IPP" and by "SIM".')
    cut, joint = cuts[0], joints[0]
    first, second = cut.joint_model, joint.joint_model
    is_same_model = (first.formula, first.equations) == (second.formula, second.equations)
    has_same_names = {name for stage in cut.stages for name in stage.names} == set(joint.names)
    if not (is_same_model and has_same_names and cut.data.equals(joint.data)):
        raise ModelError("The cut and the joint fit are of different models or data, so they cannot be compared.")
    return cut, joint


def _population(stage: Draws, pk: Draws) -> pd.DataFrame:
    """A stage's draws of the ``pk`` stage's parameters, each on a scale where it is nearly normal."""
    estimated = stage.estimated()
    columns = {}
    for entry in pk.problem.parameters.table:
        if entry.name in pk.names:
            values = estimated[entry.name].ravel()
            is_in_omega = entry.kind in (Kind.SD, Kind.CORRELATION)
            columns[entry.name] = entry.scale.forward(values) if is_in_omega else values
    return pd.DataFrame(columns)


def _subject_shifts(alone: Draws, together: Draws) -> list[_Shift]:
    """The shift in each subject's PK effects. Their mean over the subjects is taken out, to leave them independent."""
    problem = alone.problem
    if not problem.n_effects or problem.n_subjects < 2:
        return []
    source = effect_sources(together.problem, problem, len(problem.model.levels))
    is_known = source >= 0
    in_cut = alone.values.eta.reshape(-1, *source.shape)
    in_joint = together.values.eta.reshape(-1, together.values.eta[0, 0].size)[:, source]
    counts = np.maximum(is_known.sum(axis=0), 1)
    in_cut, in_joint = (eta - (eta * is_known).sum(axis=1, keepdims=True) / counts for eta in (in_cut, in_joint))
    is_used = is_known & (in_cut.std(axis=0) > 0)
    if not is_used.any(axis=1).all():  # every SD is held at zero
        return []
    return [_Shift.between(in_cut[:, k, used], in_joint[:, k, used]) for k, used in enumerate(is_used)]
