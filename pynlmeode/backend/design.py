"""The design matrices that map theta and eta to the directions along which the backend differentiates."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from pynlmeode.backend.native.jit import Kernel
from pynlmeode.backend.native.structs import Floats2, Ints, Struct


class Design(Struct):
    """Each run's directions are linear in theta and in its subject's eta:

        directions[run] = offset[run]
        directions[run, theta_direction[c]] += x[run, c] * theta[c]
        directions[run, eta_direction[r]] += z[run, r] * eta[r]

    A run is a stretch of one subject's records over which the directions are constant.
    """

    first_run: Ints  # (subjects + 1): each subject's first run
    first_output: Ints  # (runs + 1): each run's first output
    offset: Floats2  # (runs, all directions): the part that held parameters give
    x: Floats2  # (runs, free coefficients and residual parameters)
    theta_direction: Ints
    z: Floats2  # (runs, random effects)
    eta_direction: Ints
    n_random: int  # random effects move the first so many directions
    n_directions: int  # free parameters or random effects move the first so many


def with_copies(design: Design, copies: int) -> Design:
    """The design for this many copies of the subjects, one copy after another. All share one set of records."""
    if copies == 1:
        return design

    def continued(first: NDArray) -> NDArray:
        shifted = first[:-1] + first[-1] * np.arange(copies)[:, None]
        return np.append(shifted, copies * first[-1])

    return design.replace(
        first_run=continued(design.first_run),
        first_output=continued(design.first_output),
        offset=np.tile(design.offset, (copies, 1)),
        x=np.tile(design.x, (copies, 1)),
        z=np.tile(design.z, (copies, 1)),
    )


class Placement(Struct):
    """One thread's memory for ``place``."""

    design: Design
    theta: Floats2  # (copies, parameters)
    eta: Floats2  # (subjects of all copies, random effects)
    directions: Floats2  # (runs, directions): the result
    subjects: Ints  # those to place
    runs: Ints  # their runs, on return


@Kernel
def place(w: Placement, count: int) -> int:
    """Set the directions of the first ``count`` subjects' runs. List those runs, and give their number."""
    design = w.design
    subjects_per_copy = len(w.eta) // len(w.theta)
    n_runs = 0
    for i in range(count):
        subject = w.subjects[i]
        theta = w.theta[subject // subjects_per_copy]
        for run in range(design.first_run[subject], design.first_run[subject + 1]):
            directions = w.directions[run]
            for d in range(len(directions)):
                directions[d] = design.offset[run, d]
            for c in range(len(design.theta_direction)):
                directions[design.theta_direction[c]] += design.x[run, c] * theta[c]
            for r in range(len(design.eta_direction)):
                if design.z[run, r] != 0.0:
                    directions[design.eta_direction[r]] += design.z[run, r] * w.eta[subject, r]
            w.runs[n_runs] = run
            n_runs += 1
    return n_runs


class Directions:
    """Each run's directions, in ``values``. They follow the arrays ``theta`` and ``eta`` when ``update`` is called."""

    def __init__(self, design: Design, theta: NDArray, eta: NDArray) -> None:
        self.values = np.zeros(design.offset.shape)
        self._shared = Placement(design=design, theta=np.atleast_2d(theta), eta=eta, directions=self.values)
        self._by_worker: dict[int, Placement] = {}

    def memory(self, worker: int) -> Placement:
        """What the kernel ``place`` takes, on the thread with this number."""
        if worker not in self._by_worker:
            self._by_worker[worker] = self._shared.replace(
                subjects=np.empty(len(self._shared.eta), np.int64), runs=np.empty(len(self.values), np.int64)
            )
        return self._by_worker[worker]

    def update(self, worker: int, subjects: NDArray) -> NDArray:
        """Bring these subjects up to date, on the thread with this number. Give their runs."""
        placement = self.memory(worker)
        placement.subjects[: len(subjects)] = subjects
        return placement.runs[: place(placement, len(subjects))]
