"""Python's collector of reference cycles."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_FROZEN_BY_PYTHON = 1000  # Python 3.12 starts with a few hundred objects frozen; a program's gc.freeze() takes more


@contextmanager
def collector_paused() -> Iterator[None]:
    """For importing and compiling, whose many lasting objects it would search again and again."""
    was_running = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_running:
            _count_all_as_old()
            gc.enable()


def _count_all_as_old() -> None:
    """Put every object in the oldest generation, which it would otherwise reach by being searched twice."""
    if gc.get_freeze_count() < _FROZEN_BY_PYTHON:  # what a program has frozen stays so
        gc.freeze()
        gc.unfreeze()
