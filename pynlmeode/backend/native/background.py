"""Compiling kernels in other processes, on cores that would otherwise be idle.

Those processes only fill the disk cache. Whatever they have not put there, the process that needs it compiles itself.
"""

from __future__ import annotations

import atexit
import os
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pynlmeode.backend.native.jit import Kernel

# The kernels are taken in the order of their modules here. The process that is fitting compiles each as it needs it,
# beginning with the solver's, so the other takes first what a usual fit needs last, and the two meet in the middle.
ORDER = (
    "estimators.lindstrom_bates",  # like the next two, it is imported only for its own method
    "estimators.mcmc",
    "likelihood.importance",
    "estimators",
    "likelihood.warm_start",
    "likelihood.omega_information",
    "likelihood.information",
    "likelihood.scores",
    "likelihood.linearised",
    "likelihood.newton",
    "likelihood.observation_loop",
    "likelihood",
    "backend",
)


def _rank(kernel: Kernel) -> int:
    module = kernel.function.__module__.removeprefix("pynlmeode.")
    return next((k for k, start in enumerate(ORDER) if module.startswith(start)), len(ORDER))


class Background:
    """Has the package's kernels among these compiled by so many ``processes``, which end when this one does."""

    def __init__(self, kernels: Sequence[Kernel], processes: int) -> None:
        own = [kernel for kernel in kernels if kernel.function.__module__.startswith("pynlmeode.")]
        self._waiting = sorted(own, key=_rank)
        self._in_progress: dict[Kernel, threading.Event] = {}
        self._lock = threading.Lock()
        for _ in range(min(processes, len(own))):
            threading.Thread(target=self._feed_a_process, daemon=True).start()

    def take_back(self, kernel: Kernel) -> None:
        """Take a kernel off the list. If another process has begun it, wait until that has finished."""
        with self._lock:
            with suppress(ValueError):
                self._waiting.remove(kernel)
            finished = self._in_progress.get(kernel)
        if finished:
            finished.wait()

    def _feed_a_process(self) -> None:
        command = [sys.executable, "-c", f"from {__name__} import serve; serve()"]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        pipe = subprocess.PIPE
        with (
            suppress(OSError),
            subprocess.Popen(command, env=environment, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL) as process,
        ):
            assert process.stdin and process.stdout
            atexit.register(process.kill)
            is_ready = process.stdout.readline()
            while is_ready and (kernel := self._next()):
                try:
                    process.stdin.write(f"{kernel.function.__module__} {kernel.function.__name__}\n".encode())
                    process.stdin.flush()
                    is_ready = process.stdout.readline()
                finally:
                    self._in_progress[kernel].set()

    def _next(self) -> Kernel | None:
        with self._lock:
            if not self._waiting:
                return None
            kernel = self._waiting.pop(0)
            self._in_progress[kernel] = threading.Event()
            return kernel


def serve() -> None:
    """In the other process: compile each kernel that a line of the input names."""
    import_module("pynlmeode.backend.native.compiler")
    print("ready", flush=True)
    for line in sys.stdin:
        module, name = line.split()
        getattr(import_module(module), name).machine_code()
        print("ready", flush=True)
