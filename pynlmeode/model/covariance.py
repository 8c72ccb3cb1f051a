"""Covariance structures of random effects (Pinheiro & Bates 2000, section 4.2.2).

Each is a linear family of square roots, cov = L L' with L = sum(theta_k E_k). No theta is forbidden, and a
singular covariance is an ordinary point.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pynlmeode.errors import ModelError
from pynlmeode.model.language.expression import ZERO
from pynlmeode.model.language.formula import formulas_as_text, one_grouping, parameter_formulas
from pynlmeode.model.language.printing import quoted
from pynlmeode.model.structure import Structure

# A pivot below this share of its variance is rounding error: that effect is a combination of the earlier ones.
ZERO_PIVOT = 1e-14
# What is then left of its covariances must vanish too, to this share of the product of the SDs.
ZERO_COVARIANCE = 1e-6


def cholesky(cov: NDArray) -> NDArray:
    """Lower-triangular L with L L' = cov, for cov that may be singular; NaN if it is indefinite.

    ``cov`` may be complex, for derivatives by the complex step.
    """
    root = np.zeros_like(cov)
    for j in range(len(cov)):
        column = cov[j:, j] - root[j:, :j] @ root[j, :j]
        pivot = column[0]
        if pivot.real > ZERO_PIVOT * cov[j, j].real:
            root[j:, j] = column / np.sqrt(pivot)
            continue
        sd_products = np.sqrt(np.abs(cov[j, j] * np.diag(cov)[j:]))
        if np.any(np.abs(column) > ZERO_COVARIANCE * sd_products):
            return np.full_like(cov, np.nan)
    return root


class Pd(Structure):
    """Give a formula such as ``"ka + CL ~ 1"`` (or a list), or a starting covariance matrix and ``form=``.

    As in R, ``nam`` may list the parameters in place of a formula. R's ``data`` is accepted and not needed: factors
    get their levels from the data that is fitted.
    """

    correlated = True
    shared = False  # whether all effects have one SD
    largest = 200  # the most effects in a block; the basis has a square matrix for each parameter

    def __init__(
        self,
        value: str | Sequence[str] | ArrayLike | None = None,
        form: Any = None,
        nam: Sequence[str] | None = None,
        data: Any = None,
    ) -> None:
        name = type(self).__name__
        if form is None and nam is not None and not isinstance(value, str):
            form = " + ".join(map(quoted, [nam] if isinstance(nam, str) else nam)) + " ~ 1"
        elif form is None:  # the formula was given first
            form = value
            value = None
        self.value = None if value is None else np.atleast_2d(np.array(value, dtype=float)).tolist()
        self.form = form
        self.terms, self.groups = parameter_formulas(form, name)
        if any(terms.offset is not ZERO for terms in self.terms.values()):
            raise ModelError("offset() means nothing in a formula of random effects. Put it in fixed.")

    def shown_arguments(self) -> dict[str, Any]:
        return {name: formulas_as_text(value) if name == "form" else value for name, value in self.arguments().items()}

    @property
    def blocks(self) -> list[Pd]:
        """The independent parts."""
        return [self]

    def basis(self, size: int) -> NDArray:
        """The matrices E_k, stacked: (parameters, size, size)."""
        raise NotImplementedError

    def root(self, cov: NDArray) -> NDArray:
        """The square root of ``cov`` that the family holds, or one near it."""
        return cholesky(cov)


class PdSymm(Pd):
    """A general covariance matrix. Give a formula such as ``"ka + CL ~ 1"``, or a starting matrix and ``form=``.

    Parameters
    ----------
    value
        The formula, or a starting covariance matrix.
    form
        The formula, if ``value`` is a matrix.
    nam
        The parameters' names, in place of a formula.
    data
        R's argument, which is not needed.

    Examples
    --------
    >>> list(pn.refit(fit, random=pn.PdSymm("ka + CL ~ 1")).estimates.index[3:-1])
    ['sd(ka)', 'sd(CL)', 'cor(ka, CL)']
    """

    largest = 50

    def basis(self, size: int) -> NDArray:
        """One matrix for each entry of the lower triangle."""
        return np.eye(size * size).reshape(size, size, size, size)[np.tril_indices(size)]


class PdLogChol(PdSymm):
    """``PdSymm``. R's class of this name differs only in the coordinates of its search, and has the same optimum.

    Parameters
    ----------
    value
        The formula, or a starting covariance matrix.
    form
        The formula, if ``value`` is a matrix.
    nam
        The parameters' names, in place of a formula.
    data
        R's argument, which is not needed.

    Examples
    --------
    >>> list(pn.refit(fit, random=pn.PdLogChol("ka + CL ~ 1")).estimates.index[3:-1])
    ['sd(ka)', 'sd(CL)', 'cor(ka, CL)']
    """


class PdNatural(PdSymm):
    """``PdSymm``. R's class of this name differs only in the coordinates of its search, and has the same optimum.

    Parameters
    ----------
    value
        The formula, or a starting covariance matrix.
    form
        The formula, if ``value`` is a matrix.
    nam
        The parameters' names, in place of a formula.
    data
        R's argument, which is not needed.

    Examples
    --------
    >>> list(pn.refit(fit, random=pn.PdNatural("ka + CL ~ 1")).estimates.index[3:-1])
    ['sd(ka)', 'sd(CL)', 'cor(ka, CL)']
    """


class PdDiag(Pd):
    """Independent random effects. Give a formula such as ``"ka + CL ~ 1"``, or a starting matrix and ``form=``.

    Parameters
    ----------
    value
        The formula, or a starting covariance matrix.
    form
        The formula, if ``value`` is a matrix.
    nam
        The parameters' names, in place of a formula.
    data
        R's argument, which is not needed.

    Examples
    --------
    >>> list(pn.refit(fit, random=pn.PdDiag("ka + CL ~ 1")).estimates.index[3:-1])
    ['sd(ka)', 'sd(CL)']
    """

    correlated = False

    def basis(self, size: int) -> NDArray:
        return np.eye(size)[:, :, None] * np.eye(size)


class PdIdent(Pd):
    """Independent random effects with one SD.

    Parameters
    ----------
    value
        The formula, or a starting covariance matrix.
    form
        The formula, if ``value`` is a matrix.
    nam
        The parameters' names, in place of a formula.
    data
        R's argument, which is not needed.

    Examples
    --------
    >>> pn.fit(model.update(random=pn.PdIdent("CL + V ~ 1")), data).n_parameters
    5
    """

    correlated = False
    shared = True
    largest = 2000

    def basis(self, size: int) -> NDArray:
        return np.eye(size)[None]


class PdCompSymm(Pd):
    """Random effects with one SD and one correlation.

    Parameters
    ----------
    value
        The formula, or a starting covariance matrix.
    form
        The formula, if ``value`` is a matrix.
    nam
        The parameters' names, in place of a formula.
    data
        R's argument, which is not needed.

    Examples
    --------
    >>> pn.refit(fit, random=pn.PdCompSymm("CL + V ~ 1"), start=model.start, max_iter=0).n_parameters
    6
    """

    shared = True

    def basis(self, size: int) -> NDArray:
        """The projections on the effects' mean and on their differences, which are the covariance's eigenspaces."""
        on_mean = np.full((size, size), 1 / size)
        if size == 1:
            return on_mean[None]
        return np.array([on_mean, np.eye(size) - on_mean])

    def root(self, cov: NDArray) -> NDArray:
        """The symmetric root: each projection times the square root of its eigenvalue."""
        projections = self.basis(len(cov))
        eigenvalues = np.sum(projections * cov, axis=(1, 2)) / np.trace(projections, axis1=1, axis2=2)
        with np.errstate(invalid="ignore"):
            return np.tensordot(np.sqrt(eigenvalues), projections, 1)


_BLOCK_CLASSES = {kind.__name__.lower(): kind for kind in (PdSymm, PdLogChol, PdNatural, PdDiag, PdIdent, PdCompSymm)}


def _block_classes(pd_class: Any, count: int) -> list[type[Pd]]:
    """The class of each of ``count`` blocks, from one class or name, or a list of them."""
    given = pd_class if isinstance(pd_class, list | tuple) else [pd_class] * count
    keys = [str(getattr(kind, "__name__", kind)).lower() for kind in given]
    if len(keys) != count or not set(keys) <= set(_BLOCK_CLASSES):
        known = ", ".join(kind.__name__ for kind in _BLOCK_CLASSES.values())
        raise ModelError(f"pd_class must be one of {known}; or one of them for each block.")
    return [_BLOCK_CLASSES[key] for key in keys]


class PdBlocked(Pd):
    """Independent blocks, each a ``Pd*`` or a formula (for which ``pd_class`` is used, by default ``PdSymm``).

    Parameters
    ----------
    value
        The list of blocks.
    pd_class
        The class of the blocks that are given as formulas: one, or one for each.
    form
        The list of formulas, if ``value`` holds starting matrices.
    nam
        The parameters' names, in place of a formula.
    data
        R's argument, which is not needed.

    Examples
    --------
    >>> list(pn.refit(fit, random=pn.PdBlocked(["ka ~ 1", "CL + V ~ 1"]), max_iter=0).estimates.index[3:-1])
    ['sd(ka)', 'sd(CL)', 'sd(V)', 'cor(CL, V)']
    """

    def __init__(
        self, value: Any = None, pd_class: Any = "PdSymm", *, form: Any = None, nam: Any = None, data: Any = None
    ) -> None:
        """With a list in ``form`` or ``nam``, as in R, ``value`` may have a starting matrix for each block."""
        described = next((given for given in (form, nam, value) if given is not None), None)
        if not isinstance(described, list | tuple) or not described:
            raise ModelError('PdBlocked takes a list of blocks, such as ["CL + V ~ 1", PdDiag("ka ~ 1")].')
        count = len(described)
        lists = [[None] * count if given is None else given for given in (value, form, nam)]
        if not all(isinstance(given, list | tuple) and len(given) == count for given in lists):
            raise ModelError(f"PdBlocked takes value, form and nam as lists, with an entry for each of {count} blocks.")
        given = [
            block if isinstance(block, Pd) else kind(block, own_form, own_names)
            for kind, block, own_form, own_names in zip(_block_classes(pd_class, count), *lists, strict=True)
        ]
        self.value = [part for block in given for part in block.blocks]
        self.groups = one_grouping([block.groups for block in given], "PdBlocked")

    @property
    def blocks(self) -> list[Pd]:
        return list(self.value)  # type: ignore[arg-type]
