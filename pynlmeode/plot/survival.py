"""The panels of a Kaplan-Meier VPC."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import pandas as pd

from pynlmeode.plot import marks, style
from pynlmeode.studies.checks.survival import SurvivalCheck

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MARGIN = 0.02  # above 100% and below 0


class SurvivalPanel(NamedTuple):
    """One curve: of one endpoint, stratum and event."""

    endpoint: int
    labels: dict[str, Any]
    table: pd.DataFrame


def survival_panels(check: SurvivalCheck | None, endpoint: Any) -> list[SurvivalPanel]:
    """The curves of the endpoints that the argument ``endpoint`` chooses."""
    if check is None:
        return []
    chosen = check.observed.endpoint_positions(endpoint)
    panels = []
    for k, labels, table in check.strata:
        if k in chosen:
            panels += [SurvivalPanel(k, labels, rows) for _, rows in table.groupby("statistic", sort=False)]
    return panels


def draw_survival(axes: Sequence[Axes], panels: Sequence[SurvivalPanel], check: SurvivalCheck, level: float) -> None:
    """In each panel, the observed curve over the band of the simulated ones."""
    from matplotlib.ticker import PercentFormatter

    style.share_by_endpoint(axes, [panel.endpoint for panel in panels], x=True)
    for ax, (_, labels, rows) in zip(axes, panels, strict=True):
        band = f"Simulated survival ({level:.0%} CI)"
        ax.fill_between(rows["x"], rows["lower"], rows["upper"], step="post", label=band, **style.BAND)
        look = style.varied(style.CURVE, color=style.INK)
        ax.step(rows["x"], rows["observed"], where="post", label="Observed survival", **look)
        ax.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        ax.set_ylim(-_MARGIN, 1 + _MARGIN)
        title = marks.caption(check.observed.model, labels)
        style.label(ax, marks.axis_name(check.observed, check.x), rows["statistic"].iloc[0].capitalize(), title)
