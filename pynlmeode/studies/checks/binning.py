"""Bins along the horizontal axis of a visual predictive check."""

from __future__ import annotations

from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pynlmeode.errors import DataError, ModelError
from pynlmeode.studies.arguments import whole_number

MAX_BINS = 200
# A value that this many measurements share is a nominal time. Those have a bin each, if they hold most of the data.
MIN_BIN_SIZE = 5
NOMINAL_SHARE = 0.8
MAX_NOMINAL_TIMES = 60
# Otherwise the bins have about this size, up to the usual number of them. Only much data gets more.
USUAL_BIN_SIZE = 8
FEWEST_BINS = 3
USUAL_BINS = 12
LARGE_BIN_SIZE = 50
MOST_BINS = 24
# No bin spans a gap that is both this share of the whole axis, and so many times the lower quartile of the gaps.
WIDE_SHARE = 0.05
WIDE_GAPS = 10
# Two bins are close within this share of the whole axis, and this share of their distance from its start.
CLOSE_SHARE = 0.02
CLOSE_SHARE_OF_ELAPSED = 0.25
MAX_CANDIDATE_CUTS = 400  # the search for the best cuts takes the square of their number


def binned(x: NDArray, bins: int | ArrayLike | None, profile: NDArray | None = None) -> list[NDArray]:
    """The positions in each bin. Equal values stay together, and a value on an edge goes to the bin below it.

    ``profile`` numbers the subject and period that each value is from.
    """
    order = np.argsort(x, kind="stable")
    x = x[order]
    if bins is not None and np.ndim(bins):
        parts = np.split(order, _cuts_at_edges(x, np.asarray(bins, float)))
        return [part for part in parts if len(part)]
    if bins is None:
        cuts = _usual_cuts(x) if profile is None else _between_visits(x, profile[order], _usual_cuts(x))
        return np.split(order, np.union1d(cuts, _cuts_at_wide_gaps(x)))
    if whole_number(bins, "bins") > MAX_BINS:
        raise ModelError(f"bins is past the limit of {MAX_BINS}.")
    return np.split(order, _best_cuts(x, whole_number(bins, "bins")))


def _usual_cuts(x: NDArray) -> NDArray:
    """Where sorted values are cut by default. A sample that is off the nominal times joins the nearest one."""
    values, counts = np.unique(x, return_counts=True)
    is_nominal = counts >= MIN_BIN_SIZE
    if is_nominal.sum() <= MAX_NOMINAL_TIMES and counts[is_nominal].sum() >= NOMINAL_SHARE * len(x):
        nominal = values[is_nominal]
        return np.searchsorted(x, (nominal[:-1] + nominal[1:]) / 2, "right")
    fewest = min(FEWEST_BINS, len(x) // MIN_BIN_SIZE + 1)
    most = np.clip(len(x) // LARGE_BIN_SIZE, USUAL_BINS, MOST_BINS)
    return _best_cuts(x, int(np.clip(len(x) // USUAL_BIN_SIZE, fewest, most)))


def _between_visits(x: NDArray, profile: NDArray, cuts: NDArray) -> NDArray:
    """The cuts, less any that only parts early samples from late ones of the same planned time, as 12.2 from 12.3.

    Such bins are close together, and no profile has a sample in both.
    """
    kept = []
    start = 0
    for cut, end in pairwise([*cuts, len(x)]):
        before, after = np.median(x[start:cut]), np.median(x[cut:end])
        is_close = after - before < min(CLOSE_SHARE * (x[-1] - x[0]), CLOSE_SHARE_OF_ELAPSED * (before - x[0]))
        if not is_close or np.isin(profile[cut:end], profile[start:cut]).any():
            kept.append(cut)
            start = cut
    return np.array(kept, int)


def _cuts_at_wide_gaps(x: NDArray) -> NDArray:
    """Where sorted values lie too far apart to share a bin, however few that leaves in one."""
    gaps = np.diff(x)
    if not len(gaps):
        return np.zeros(0, int)
    return np.flatnonzero(gaps > max(WIDE_SHARE * (x[-1] - x[0]), WIDE_GAPS * np.quantile(gaps, 0.25))) + 1


def _cuts_at_edges(x: NDArray, edges: NDArray) -> NDArray:
    if edges.ndim > 1 or len(edges) < 2 or not (np.diff(edges) > 0).all():
        raise ModelError("bins must be a number, or two or more edges that rise.")
    if x[0] < edges[0] or x[-1] > edges[-1]:
        raise DataError(f"The bins' edges must span the observations, which run from {x[0]:g} to {x[-1]:g}.")
    return np.searchsorted(x, edges[1:-1], "right")


def _best_cuts(x: NDArray, count: int) -> NDArray:
    """The partition of sorted values with the least sum of squares, by dynamic programming (Fisher 1958).

    The squares of the values keep clusters whole, and those of their ranks keep the counts alike. A bin with less
    than a third of its share is a last resort.
    """
    cuts = np.flatnonzero(np.diff(x)) + 1
    if len(cuts) < count:
        return cuts
    stride = max(len(cuts) // max(MAX_CANDIDATE_CUTS, count), 1)
    ends = np.r_[0, cuts[::stride], len(x)]
    # cost[i, j] is that of one bin from ends[i] to ends[j].
    sizes = ends - ends[:, None]
    cost = np.where(sizes < len(x) / count / 3, float(len(x)), 0.0)
    cost[sizes <= 0] = np.inf
    scaled_values = (x - x[0]) / (x[-1] - x[0])
    scaled_ranks = np.linspace(0, 1, len(x))
    for u in (scaled_values, scaled_ranks):
        sums = np.r_[0, np.cumsum(u)][ends]
        squares = np.r_[0, np.cumsum(u**2)][ends]
        cost += squares - squares[:, None] - (sums - sums[:, None]) ** 2 / np.maximum(sizes, 1)

    least = cost[0]  # of the bins so far, by where the last one ends
    previous_ends = []
    for _ in range(count - 1):
        total = least[:, None] + cost
        previous_ends.append(total.argmin(axis=0))
        least = total.min(axis=0)
    end = len(ends) - 1
    chosen = []
    for previous in reversed(previous_ends):
        end = previous[end]
        chosen.append(end)
    return ends[chosen[::-1]]
