"""Matplotlib's axes, without the ticks that nobody will see. Importing this module imports matplotlib.

A new panel makes four ticks only to set their properties, and a drawn one makes every tick even if all are hidden. That
is half the time of a page of small panels. These axes make a tick when it is first shown, and are otherwise the same.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from matplotlib.axes import Axes
from matplotlib.axis import Axis, XAxis, YAxis

_SIDES = ("left", "right", "bottom", "top")
_TICK_PARTS = ("gridOn", *_SIDES, *(f"label{side}" for side in _SIDES))


class _LateTicks(Axis):
    @contextmanager
    def _making_no_ticks(self) -> Iterator[None]:
        """An axis makes its lists of ticks at first use. Those that it has not made yet are empty for the while."""
        unmade = [name for name in ("majorTicks", "minorTicks") if name not in vars(self)]
        vars(self).update({name: [] for name in unmade})
        try:
            yield
        finally:
            for name in unmade:
                vars(self).pop(name, None)

    def set_tick_params(self, *arguments: Any, **options: Any) -> None:
        with self._making_no_ticks():
            super().set_tick_params(*arguments, **options)

    def set_clip_path(self, *arguments: Any, **options: Any) -> None:
        with self._making_no_ticks():
            super().set_clip_path(*arguments, **options)

    def draw(self, renderer: Any) -> None:
        if self.get_label_text() or any(self.get_tick_params().get(part) for part in _TICK_PARTS):
            super().draw(renderer)


class _XAxis(_LateTicks, XAxis):
    pass


class _YAxis(_LateTicks, YAxis):
    pass


class QuickAxes(Axes):
    """For ``add_subplot(axes_class=QuickAxes)``."""

    def _init_axis(self) -> None:
        """The method by which matplotlib's own projections choose their kinds of axis."""
        self.xaxis = _XAxis(self, clear=False)
        self.yaxis = _YAxis(self, clear=False)
        for side, spine in self.spines.items():
            spine.register_axis(self.yaxis if side in ("left", "right") else self.xaxis)
