"""The quick axes lean on matplotlib's internals, so each picture is compared with that of its own axes."""

import io
import pickle

import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.axes import Axes
from matplotlib.axis import Axis, Tick
from matplotlib.ticker import ScalarFormatter

import pynlmeode as pn
from pynlmeode.plot import quick_axes
from tests.models import THEOPH, theoph


@pytest.fixture(scope="module")
def fit():
    return pn.fit(THEOPH, theoph())


@pytest.fixture(autouse=True)
def closed():
    yield
    plt.close("all")


def pixels(figure, **options):
    file = io.BytesIO()
    figure.savefig(file, format="rgba", **options)
    return np.frombuffer(file.getvalue(), np.uint8)


def assert_same_pictures(pictures, monkeypatch):
    quick = pictures()
    monkeypatch.setattr(quick_axes, "QuickAxes", Axes)
    for picture, plain in zip(quick, pictures(), strict=True):
        np.testing.assert_array_equal(picture, plain)


FIGURES = {
    "individuals": lambda fit: pn.plot.individuals(fit, [1, 2, 3, 4, 5]),
    "individuals, log": lambda fit: pn.plot.individuals(fit, [1, 2, 3, 4, 5], log="xy"),
    "minor ticks": lambda fit: pn.plot.goodness_of_fit(fit, log=True),
    "shared and removed panels": pn.plot.eta_pairs,
}


@pytest.mark.parametrize("name", FIGURES)
def test_a_figure_is_the_same_as_on_plain_axes(fit, name, monkeypatch):
    assert_same_pictures(lambda: [pixels(FIGURES[name](fit))], monkeypatch)


def large_numbers(ax):
    ax.yaxis.set_major_formatter(ScalarFormatter())
    ax.set_ylim(0, 3e9)


ADJUSTMENTS = [
    lambda ax: ax.grid(color="red"),
    lambda ax: ax.tick_params(left=True, labelleft=True, labelbottom=True, length=7, labelsize=11),
    lambda ax: ax.get_yticklabels()[1].set(color="red", fontsize=15),
    lambda ax: ax.yaxis.get_major_ticks()[2].tick1line.set_markersize(15),
    lambda ax: ax.set_xticks([1, 2, 4, 8, 12, 16, 20, 24], list("abcdefgh"), rotation=45),
    lambda ax: (ax.set_ylabel("Two\nlines"), ax.figure.align_ylabels()),
    lambda ax: (ax.minorticks_on(), ax.grid(which="minor")),
    lambda ax: ax.spines["left"].set_position(("outward", 8)),
    large_numbers,
    lambda ax: ax.twinx().plot([0, 24], [0, 1]),
    lambda ax: ax.figure.set_size_inches(5, 4),
    lambda ax: ax.clear(),
]


@pytest.mark.parametrize("draw", [lambda fit: pn.plot.individuals(fit, [1, 2, 3]), pn.plot.iwres])
def test_a_panel_is_adjusted_as_plain_axes_are(fit, draw, monkeypatch):
    def pictures():
        figure = draw(fit)
        return [(adjust(figure.axes[1]), pixels(figure, dpi=50))[1] for adjust in ADJUSTMENTS]

    assert_same_pictures(pictures, monkeypatch)


def test_a_figure_can_be_pickled_cropped_and_rasterized(fit, monkeypatch):
    def pictures():
        figure = pn.plot.individuals(fit, [1, 2, 3])
        figure.axes[0].set_rasterized(True)
        figure.savefig(io.BytesIO(), format="svg")
        return [pixels(pickle.loads(pickle.dumps(figure)), bbox_inches="tight")]

    assert_same_pictures(pictures, monkeypatch)


def test_an_axis_builds_one_tick_of_each_kind_and_places_them_once(fit, monkeypatch):
    calls = []
    for kind, name in [(Tick, "__init__"), (Axis, "_update_ticks"), (Axis, "_get_ticklabel_bboxes")]:
        method = getattr(kind, name)
        monkeypatch.setattr(kind, name, lambda *a, _f=method, **k: calls.append(_f.__name__) or _f(*a, **k))
    figure = pn.plot.acf(fit)
    figure.set_layout_engine("none")
    figure.canvas.draw()
    assert calls.count("__init__") <= 4
    assert calls.count("_update_ticks") == calls.count("_get_ticklabel_bboxes") == 2
    assert all(hasattr(figure.axes[0].xaxis, name) for name in quick_axes._MEASURES)
