"""NONMEM's control streams: ``read`` translates one into an ordinary model, its data and the steps to take."""

from pathlib import Path

from pynlmeode.interface.nonmem.reading import read
from pynlmeode.interface.nonmem.records import StreamError
from pynlmeode.interface.nonmem.run import Run

__all__ = ["Run", "StreamError", "example", "read"]


def example() -> Path:
    """A control stream for the theophylline data, to try things on.

    Returns
    -------
    Path
        That of ``run1.mod``. Its data is beside it.

    Examples
    --------
    >>> pn.nonmem.example().name
    'run1.mod'
    """
    return Path(__file__).parent / "example" / "run1.mod"
