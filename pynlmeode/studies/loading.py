"""``load``: whatever a ``save`` wrote."""

from __future__ import annotations

from os import PathLike
from typing import Any

from pynlmeode.results import saving
from pynlmeode.results.fit import Fit
from pynlmeode.results.posterior import Posterior
from pynlmeode.studies.sequential.result import SequentialFit


def load(path: str | PathLike[str]) -> Any:
    """Read a fit, a sequential result or a posterior from the file that its ``save`` wrote.

    Nothing in the file is executed. Files of every earlier release can be read.

    Parameters
    ----------
    path : str or path
        The file.

    Returns
    -------
    Fit, SequentialFit or Posterior
        What was saved, with its model and data.

    Examples
    --------
    >>> data = pd.DataFrame({"DV": [1.0, 2.0, 6.0]})
    >>> pn.fit(pn.Model("DV ~ a", start={"a": 1}), data).save("mean.fit")
    >>> print(round(pn.load("mean.fit").params["a"], 2))
    3.0
    """
    return saving.read(path, {kind.SAVED_AS: kind.from_plain for kind in (Fit, SequentialFit, Posterior)})
