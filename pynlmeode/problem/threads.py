"""Share subjects among threads. Each subject's numbers are its own, so the thread count changes no result."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache

import numpy as np
from numpy.typing import NDArray

from pynlmeode.backend.native.lanes import LANES
from pynlmeode.errors import ModelError

CHUNK = 32 * LANES  # subjects whose working arrays stay in the cache
WORTHWHILE = 1e-3  # seconds of work for each thread; handing over costs a good part of that


def available() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One pool for each process, since threads do not survive a fork."""
    return ThreadPoolExecutor(max(available(), 4), "pynlmeode")


class Team:
    """Runs ``job(worker, subjects)`` over all subjects. With ``threads=None``, on as many as repay it."""

    def __init__(self, sizes: NDArray, threads: int | None) -> None:
        if threads is not None and (not isinstance(threads, int | np.integer) or threads < 1):
            raise ModelError(f"threads must be a positive whole number or None, not {threads!r}.")
        self._subjects = np.argsort(-sizes, kind="stable")  # neighbouring lanes then finish together
        self._threads, self._seconds = threads, 0.0
        self._chunks: dict[int, list[NDArray]] = {}

    def run(self, job: Callable[[int, NDArray], None]) -> None:
        blocks = -(-len(self._subjects) // LANES)
        count = self._threads or (
            min(available(), int(self._seconds / WORTHWHILE)) if self._seconds > WORTHWHILE else 1
        )
        count = max(min(count, blocks), 1)
        if count not in self._chunks:
            pieces = count * -(-len(self._subjects) // (CHUNK * count))
            size = LANES * -(-blocks // max(pieces, 1))
            self._chunks[count] = [self._subjects[at : at + size] for at in range(0, len(self._subjects), size)]
        chunks, lock, began = iter(self._chunks[count]), threading.Lock(), time.perf_counter()

        def work(worker: int) -> None:
            nonlocal chunks
            try:
                while True:
                    with lock:
                        chunk = next(chunks, None)
                    if chunk is None:
                        return
                    job(worker, chunk)
            except BaseException:
                chunks = iter(())  # so that the others stop too, as on Ctrl-C
                raise

        others = [_pool(os.getpid()).submit(work, worker) for worker in range(1, count)]
        try:
            work(0)
        finally:
            if others:
                wait(others)
        for other in others:
            other.result()
        self._seconds = (time.perf_counter() - began) * count
