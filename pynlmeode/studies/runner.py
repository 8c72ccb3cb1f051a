"""The runner that every study of many fits uses: local workers or a Dask cluster, a checkpoint, and a progress bar."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor
from typing import Any, Self

from pynlmeode.errors import ConvergenceWarning, DataWarning, ModelError
from pynlmeode.estimators.progress import Progress
from pynlmeode.studies.checkpoint import Checkpoint, Key

RESTARTS = 2  # of the local workers, if one is killed


def check_workers(n_jobs: Any) -> None:
    """Refuse an ``n_jobs`` that joblib would not take."""
    if n_jobs is not None and (not isinstance(n_jobs, int) or n_jobs == 0):
        raise ModelError(f"n_jobs must be a number of workers, or -1 for one on each core; not {n_jobs!r}.")


class Runner:
    """A context manager that carries out the tasks of the study called ``what``, in one batch or in several.

    The bar counts tasks as ``unit``, up to ``total`` if that is known. The study must have claimed any ``checkpoint``.
    """

    def __init__(
        self,
        what: str,
        unit: str,
        total: int | None = None,
        *,
        n_jobs: int | None = None,
        checkpoint: Checkpoint | None = None,
        progress: bool = True,
    ) -> None:
        check_workers(n_jobs)
        self.failed = 0  # fits, so far
        self._n_jobs = n_jobs
        self._checkpoint = checkpoint
        self._bar = Progress(what, unit, total, progress)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self._bar.__exit__(*exception)

    def run(
        self,
        keys: Iterable[Key],
        task: Callable[[Any], Callable[[], Any]],
        *,
        write: Callable[[Any], Any] = lambda result: result,
        read: Callable[[Any], Any] = lambda plain: plain,
        failures: Callable[[Any], int] = lambda result: 0,
    ) -> list[Any]:
        """The result of each key's task, in the order of the keys. A task that the checkpoint has is not run again.

        task: ``task(key)`` is called in this process, shortly before a worker is free, and gives the call for the
            worker to make: usually a ``functools.partial``.
        write: turns a result into plain data for the checkpoint, unless JSON can hold it as it is.
        read: turns that back into a result, and raises ``ValueError`` or the like if it is damaged.
        failures: counts the failed fits in a result, for the progress bar and for ``failed``.
        """
        keys = list(keys)
        done = self._checkpoint.read(keys, read) if self._checkpoint else {}
        self.failed += sum(map(failures, done.values()))
        self._bar.advance(len(done))
        # Workers that are threads of this process change its warning filters, which are put back afterwards.
        with warnings.catch_warnings():
            for key, result in self._as_finished([key for key in keys if key not in done], task):
                if self._checkpoint:
                    self._checkpoint.write(key, write(result))
                done[key] = result
                self.failed += failures(result)
                self._bar.advance(note=f"{self.failed} fits failed" if self.failed else "")
        return [done[key] for key in keys]

    def _as_finished(self, keys: list[Key], task: Callable[[Key], Callable[[], Any]]) -> Iterator[tuple[Key, Any]]:
        may_be_configured = "joblib" in sys.modules  # by parallel_config
        if self._n_jobs == 1 or (self._n_jobs is None and not may_be_configured):
            yield from (_keyed(key, task(key)) for key in keys)
            return
        from joblib import Parallel, delayed

        left = dict.fromkeys(keys)  # a set that keeps its order
        restarts = 0
        while left:
            calls = (delayed(_keyed)(key, task(key)) for key in list(left))
            try:
                for key, result in Parallel(self._n_jobs, return_as="generator_unordered")(calls):
                    del left[key]
                    yield key, result
            except BrokenExecutor:
                restarts += 1
                if restarts > RESTARTS:
                    raise


def quietly(call: Callable[[], Any]) -> Any:
    """Make a call without the warnings of its fits, whose messages the study keeps in its own tables."""
    with warnings.catch_warnings():
        for category in (ConvergenceWarning, DataWarning):
            warnings.simplefilter("ignore", category)
        return call()


def _keyed(key: Key, call: Callable[[], Any]) -> tuple[Key, Any]:
    """A worker's job.

    The data comes within the call: joblib would scatter a bare frame to one Dask worker, to be lost if that dies.
    """
    return key, quietly(call)
