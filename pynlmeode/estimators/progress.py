"""A progress bar that appears only on long jobs, and only where someone is watching."""

from __future__ import annotations

import sys
import time
from typing import Any, Self

PATIENCE = 2.0  # seconds


class Progress:
    def __init__(self, what: str, unit: str, total: int | None = None, enabled: bool = True) -> None:
        self._options = {"desc": what, "unit": unit, "total": total, "leave": False}
        watched = getattr(sys.stderr, "isatty", bool)() or "ipykernel" in sys.modules
        self._due = time.monotonic() + PATIENCE if enabled and watched else float("inf")
        self._count = 0
        self._bar: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        if self._bar is not None:
            self._bar.close()

    def advance(self, count: int = 1, note: str = "") -> None:
        if self._bar is None and time.monotonic() > self._due:
            from tqdm import tqdm

            self._bar = tqdm(initial=self._count, **self._options)
        self._count += count
        if self._bar is not None:
            self._bar.set_postfix_str(note, refresh=False)
            self._bar.update(count)
