"""Matplotlib's axes, with less work on their ticks. Importing this module imports matplotlib.

Ticks take more than half the time of a figure of small panels. These axes draw the same picture, but

- make a tick when it is first needed, where matplotlib makes four in each new panel only to set their properties;
- copy further ticks from the first, where matplotlib builds each anew and then copies the first one's properties;
- place and measure the ticks once in each drawing, where matplotlib does so up to five times.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from copy import copy
from typing import Any

from matplotlib.artist import allow_rasterization
from matplotlib.axes import Axes
from matplotlib.axis import Axis, Tick, XAxis, YAxis

_SIDES = ("left", "right", "bottom", "top")
_TICK_PARTS = ("gridOn", *_SIDES, *(f"label{side}" for side in _SIDES))
_TICK_LISTS = ("majorTicks", "minorTicks")
_TICK_ARTISTS = ("tick1line", "tick2line", "gridline", "label1", "label2")
_MEASURES = ("_update_ticks", "_get_ticklabel_bboxes", "_update_label_position")  # an axis's methods


@contextmanager
def _standing_in(target: Any, attributes: dict[str, Any]) -> Iterator[None]:
    """Give an object these attributes for the while."""
    earlier = {name: vars(target)[name] for name in attributes if name in vars(target)}
    vars(target).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            vars(target).pop(name, None)
        vars(target).update(earlier)


def _once(method: Callable[..., Any]) -> Callable[..., Any]:
    """A function that calls the method the first time, and afterwards gives that result again."""
    results: list[Any] = []

    def remembering(*arguments: Any, **options: Any) -> Any:
        if not results:
            results.append(method(*arguments, **options))
        return results[0]

    return remembering


def _copied(tick: Tick) -> Tick:
    """A tick that looks the same, and can be changed by itself."""
    twin = copy(tick)
    vars(twin).update({name: copy(getattr(tick, name)) for name in _TICK_ARTISTS})
    for label in (twin.label1, twin.label2):
        label.set_fontproperties(label.get_fontproperties().copy())
    twin.set_visible(True)
    return twin


class _QuickAxis(Axis):
    def set_tick_params(self, *arguments: Any, **options: Any) -> None:
        """An axis makes its lists of ticks at first use. Those that it has not made yet are empty for the while."""
        with _standing_in(self, {name: [] for name in _TICK_LISTS if name not in vars(self)}):
            super().set_tick_params(*arguments, **options)

    def set_clip_path(self, *arguments: Any, **options: Any) -> None:
        """It clips nothing but its ticks' grid lines. Ticks that are made later are clipped then."""
        if any(name in vars(self) for name in _TICK_LISTS):
            super().set_clip_path(*arguments, **options)

    def get_major_ticks(self, numticks: int | None = None) -> list[Tick]:
        self._lengthen(self.majorTicks, numticks or 0)
        return super().get_major_ticks(numticks)

    def get_minor_ticks(self, numticks: int | None = None) -> list[Tick]:
        self._lengthen(self.minorTicks, numticks or 0)
        return super().get_minor_ticks(numticks)

    def _lengthen(self, ticks: list[Tick], count: int) -> None:
        if ticks[0].gridline.get_clip_box() is None:
            ticks[0].gridline.set_clip_box(self.axes.bbox)
        ticks.extend([_copied(ticks[0]) for _ in range(len(ticks), count)])

    def measuring_once(self) -> AbstractContextManager[None]:
        return _standing_in(self, {name: _once(getattr(self, name)) for name in _MEASURES if hasattr(self, name)})

    def _shows_ticks(self, which: Any) -> bool:
        return any(map(self.get_tick_params(which).get, _TICK_PARTS))

    @allow_rasterization
    def draw(self, renderer: Any) -> None:
        """With no label, there is no place to find for it. With no ticks either, there is nothing to draw."""
        if self.get_label_text():
            super().draw(renderer)
        elif any(map(self._shows_ticks, ("major", "minor"))):
            with _standing_in(self, {"_update_label_position": lambda renderer: None}):
                super().draw(renderer)


class _XAxis(_QuickAxis, XAxis):
    pass


class _YAxis(_QuickAxis, YAxis):
    pass


class QuickAxes(Axes):
    """For ``add_subplot(axes_class=QuickAxes)``."""

    xaxis: _XAxis
    yaxis: _YAxis

    def _init_axis(self) -> None:
        """The method by which matplotlib's own projections choose their kinds of axis."""
        self.xaxis = _XAxis(self, clear=False)
        self.yaxis = _YAxis(self, clear=False)
        for side, spine in self.spines.items():
            spine.register_axis(self.yaxis if side in ("left", "right") else self.xaxis)

    @contextmanager
    def _unchanging(self) -> Iterator[None]:
        """For as long as the panel is being measured or drawn."""
        for spine in self.spines.values():
            spine.get_position()  # a spine goes to the panel's edge only when asked where it is, usually by a tick
        with self.xaxis.measuring_once(), self.yaxis.measuring_once():
            yield

    def get_tightbbox(self, *arguments: Any, **options: Any) -> Any:
        with self._unchanging():
            return super().get_tightbbox(*arguments, **options)

    @allow_rasterization
    def draw(self, renderer: Any) -> None:
        with self._unchanging():
            super().draw(renderer)
