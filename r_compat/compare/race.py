"""What a race is, and how each side is timed."""

from __future__ import annotations

import json
import os
import shlex
import subprocess
import tempfile
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

import pynlmeode as pn

ONE_THREAD = dict.fromkeys(
    (f"{library}_NUM_THREADS" for library in ("OMP", "OPENBLAS", "MKL", "NUMBA", "RAYON", "R_DATATABLE")), "1"
)
REPEAT_FOR = 1.0  # seconds: quicker work is repeated for this long, and its least time counts
_MARK = "RESULT "


class Result(NamedTuple):
    seconds: float
    objective: float = float("nan")  # minus twice a log-likelihood, in the same convention on both sides
    note: str = ""
    comparable: bool = True  # false if the note says why the objective is of another kind


class PeerError(RuntimeError):
    """The peer did not finish."""


@dataclass(frozen=True)
class Peer:
    """Another program. ``probe`` is what to add to ``command`` to have it print its version."""

    name: str
    option: str  # of the command line, and with PYNLMEODE_ before it, of the environment
    command: str
    probe: tuple[str, ...]

    def execute(self, *arguments: str) -> str:
        with tempfile.TemporaryDirectory() as folder:
            try:
                words = [*shlex.split(self.command), *arguments]
                done = subprocess.run(words, capture_output=True, text=True, cwd=folder, env=os.environ | ONE_THREAD)
            except (OSError, ValueError) as error:
                raise PeerError(str(error)) from error
        if done.returncode:
            raise PeerError(" ".join(done.stderr.split())[-200:] or f"exit status {done.returncode}")
        return done.stdout

    def version(self) -> str | None:
        """None if it is not installed."""
        try:
            return self.execute(*self.probe).strip() or None
        except PeerError:
            return None

    def run(self, script: str, job: Mapping[str, Any], data: pd.DataFrame | None = None) -> Result:
        """Run a file of ``peers/`` on a JSON job, whose ``data`` is the path of a CSV file.

        The script prints a line of ``RESULT `` and then JSON with ``seconds``, and perhaps ``objective`` and ``note``.
        """
        with tempfile.TemporaryDirectory() as folder:
            table, request = Path(folder, "data.csv"), Path(folder, "job.json")
            if data is not None:
                data.to_csv(table, index=False)
            request.write_text(json.dumps({**job, "data": str(table), "repeat_for": REPEAT_FOR}), encoding="utf-8")
            printed = self.execute(peer_file(script), str(request))
        lines = [line.removeprefix(_MARK) for line in printed.splitlines() if line.startswith(_MARK)]
        if not lines:
            raise PeerError("it printed no result")
        return Result(**json.loads(lines[-1]))


@dataclass(frozen=True)
class Race:
    """One piece of work, done by both sides. ``theirs`` gets the peer, with the command that the user chose."""

    name: str
    ours: Callable[[], Result]
    theirs: Callable[[Peer], Result]
    reference: bool = True  # whether it needs the reference cases


@dataclass(frozen=True)
class Group:
    name: str
    title: str
    peer: Peer
    races: Sequence[Race]


def peer_file(name: str) -> str:
    return str(files("r_compat.compare") / "peers" / name)


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    """The least CPU time of the work after a first run that is not counted, and its result."""
    times: list[float] = []
    with warnings.catch_warnings(action="ignore", category=pn.ConvergenceWarning):
        work()
        while sum(times) < REPEAT_FOR and len(times) < 20:
            began = time.process_time()
            result = work()
            times.append(time.process_time() - began)
    return min(times), result


def timed_fit(work: Callable[[], pn.Fit]) -> Result:
    """A fit with its standard errors. The objective is R's -2 log-likelihood for "lb", and else NONMEM's."""

    def whole() -> pn.Fit:
        fit = work()
        fit.bse  # noqa: B018
        return fit

    seconds, fit = timed(whole)
    return Result(seconds, -2 * fit.llf if fit.method == "lb" else fit.ofv, "" if fit.converged else "not converged")
