"""Share the work on subjects among threads, in such a way that the number of threads changes no result."""

from __future__ import annotations

import math
import os
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextvars import copy_context
from functools import cache, cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pynlmeode.backend.native.lanes import LANES
from pynlmeode.errors import ModelError

CHUNK = 32 * LANES  # subjects whose working arrays stay in the processor's cache
CHUNK_RECORDS = 12 * CHUNK  # or more subjects, if they have no more records than this between them
MAX_SUMMED_CHUNKS = 64  # enough to keep many threads busy; each chunk's partial sums must be stored and added
WORTHWHILE = 2.5e-4  # seconds of work that repay one more thread; waking it costs a good part of that
LONE_RUN_WEIGHT = 0.1  # one slow run may be a compilation or a busy machine, so it counts for this share of its time
MIN_EXECUTOR_THREADS = 4  # so that a user's small ``threads=`` is honoured on a machine with fewer cores
CACHE_LINE = 16  # floats; 128 bytes is the widest cache line in common use


def available() -> int:
    """The number of cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def private_zeros(*shape: int) -> NDArray:
    """Zeros that share no cache line with another array, so that one thread writes to them without slowing others."""
    memory = np.zeros(math.prod(shape) + 2 * CACHE_LINE)
    return memory[CACHE_LINE:-CACHE_LINE].reshape(shape)


@cache
def _executor(process: int) -> ThreadPoolExecutor:
    """One executor for each process, since threads do not survive a fork."""
    return ThreadPoolExecutor(max(available(), MIN_EXECUTOR_THREADS), "pynlmeode")


class SubjectPool:
    """Calls ``job(worker, subjects)`` on chunks of the subjects, until it has had each subject once.

    ``worker`` numbers the thread from 0, so that a job can keep a workspace for each. ``subjects`` holds indices.
    ``sizes`` measures each subject's work, such as its number of records. With ``threads=None`` the pool times its
    jobs and uses as many threads as would have repaid the last ones, so a much lighter job needs a pool of its own.
    """

    def __init__(self, sizes: NDArray, threads: int | None) -> None:
        if threads is not None and (not isinstance(threads, int | np.integer) or threads < 1):
            raise ModelError(f"threads must be a positive whole number or None, not {threads!r}.")
        self._sizes = sizes
        self._threads = threads
        # With few subjects, a job is many short calls, between which the threads wait for Python's lock.
        self._worthwhile_seconds = WORTHWHILE * max(1, CHUNK / max(len(sizes), LANES))
        self._expected_seconds = 0.0  # for a job over all the subjects, in one thread
        self._last_seconds = 0.0
        self._lane_chunks: dict[int, list[NDArray]] = {}  # by the number of threads

    def run(self, job: Callable[[int, NDArray], object]) -> None:
        """For a job whose results are each subject's own, and so do not depend on how the subjects are split."""
        if 0 < len(self._sizes) <= LANES:  # one vector of subjects never uses a second thread, so needs no timing
            job(0, self._fixed_chunks[0])
            return
        threads = self._thread_count(most=math.ceil(len(self._sizes) / LANES))
        if threads not in self._lane_chunks:
            self._lane_chunks[threads] = self._split_for_lanes(threads)
        if self._threads == 1:  # then no choice depends on the time taken
            for subjects in self._lane_chunks[threads]:
                job(0, subjects)
        else:
            self._map(job, self._lane_chunks[threads])

    def sum(self, job: Callable[[int, NDArray], tuple[Any, ...]]) -> tuple[Any, ...]:
        """For a job that returns a tuple of sums over its subjects, numbers or new arrays. Gives their totals.

        Rounding depends on the order of addition, so these chunks and their order depend on the data alone.
        """
        chunks = self._fixed_chunks
        if len(chunks) == 1:
            return job(0, chunks[0])
        return tuple(map(sum, zip(*self._map(job, chunks), strict=True)))

    def _split_for_lanes(self, threads: int) -> list[NDArray]:
        """As many chunks for each thread, of a size for the cache, that fill the solver's vector lanes."""
        subjects = np.argsort(-self._sizes, kind="stable")  # neighbouring lanes then finish together
        vectors = math.ceil(len(subjects) / LANES)
        needed = min(len(subjects) / CHUNK, max(self._sizes.sum(), 1) / CHUNK_RECORDS)
        chunks = threads * math.ceil(needed / threads)
        length = LANES * math.ceil(vectors / max(chunks, 1))
        return [subjects[first : first + length] for first in range(0, len(subjects), length)]

    @cached_property
    def _fixed_chunks(self) -> list[NDArray]:
        """Runs of consecutive subjects with about equal work. A power of 2 of them suits most numbers of threads."""
        subjects = np.arange(len(self._sizes))
        most = min(len(subjects) // CHUNK, MAX_SUMMED_CHUNKS)
        if most < 2:
            return [subjects]
        count = 2 ** int(math.log2(most))
        work = np.cumsum(self._sizes)
        ends = 1 + np.searchsorted(work, work[-1] * np.arange(1, count) / count)
        return np.split(subjects, ends)

    def _thread_count(self, most: int) -> int:
        if self._threads is not None:
            return max(min(self._threads, most), 1)
        worthwhile = min(int(self._expected_seconds / self._worthwhile_seconds), most)
        return min(worthwhile, available()) if worthwhile > 1 else 1

    def _map(self, job: Callable[[int, NDArray], Any], chunks: list[NDArray]) -> list[Any]:
        """The job's result for each chunk. Threads take chunks from one queue; the calling thread is worker 0."""
        queue = deque(enumerate(chunks))
        results: list[Any] = [None] * len(chunks)

        def work(worker: int) -> float:
            """Take chunks until none is left. Gives the mean seconds for one."""
            began = time.perf_counter()
            done = 0
            try:
                while True:
                    try:
                        place, subjects = queue.popleft()
                    except IndexError:
                        return (time.perf_counter() - began) / max(done, 1)
                    results[place] = job(worker, subjects)
                    done += 1
            finally:
                queue.clear()  # so that after an error or Ctrl-C the other threads stop too

        # A copy of the context carries NumPy's error state into the other threads.
        workers = range(1, self._thread_count(most=len(chunks)))
        futures = [_executor(os.getpid()).submit(copy_context().run, work, worker) for worker in workers]
        try:
            seconds = work(0) * len(chunks)
        finally:
            started = [future for future in futures if not future.cancel()]
            if started:
                wait(started)
        for future in started:
            future.result()  # raises that thread's error, if it had one
        self._expected_seconds = max(min(seconds, self._last_seconds), LONE_RUN_WEIGHT * seconds)
        self._last_seconds = seconds
        return results
