"""``$PRIOR NWPRI``: a normal prior on the first THETAs, and inverse Wishart priors on blocks of OMEGA and SIGMA."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from pynlmeode.interface.nonmem.declarations import (
    NO_BOUND,
    Block,
    Declarations,
    Matrix,
    Theta,
    Values,
    read_blocks,
    read_thetas,
)
from pynlmeode.interface.nonmem.options import known_options, written_options
from pynlmeode.interface.nonmem.records import PRIORS, Record, Stream, StreamError
from pynlmeode.interface.nonmem.scales import rescaled

_COUNTS = ("NTHETA", "NETA", "NEPS", "NTHP", "NETP", "NEPP", "NPEXP")
_EFFECT = re.compile(r"\b(ETA|EPS|ERR) *\( *([0-9]{1,3}) *\)")
_FOR_SIMULATION = ("PLEV", "ISS", "NSAM", "ICMAX", "CNT")  # of parameters, from the prior


@dataclass(frozen=True, eq=False)
class BlockPrior:
    """For the effects of ``span``: the ``mode`` of their covariance matrix, and its degrees of freedom."""

    span: slice
    mode: NDArray
    df: float
    line: int

    def penalty(self, matrix: NDArray) -> float:
        block = matrix[self.span, self.span]
        if not block.any():
            return 0.0
        return self.df * (np.trace(np.linalg.solve(block, self.mode)) + np.linalg.slogdet(block)[1])


@dataclass(frozen=True, eq=False)
class Prior:
    """The first THETAs have this ``mean`` and ``covariance``."""

    mean: NDArray
    covariance: NDArray
    omega: tuple[BlockPrior, ...]
    sigma: tuple[BlockPrior, ...]
    line: int

    def penalty(self, values: Values) -> float:
        """What NONMEM adds to its objective. With d = theta - mean, that is

        d' inv(covariance) d + the sum over blocks of df [tr(mode inv(block)) + log det(block)].
        """
        distance = values.theta[: len(self.mean)] - self.mean
        total = distance @ np.linalg.solve(self.covariance, distance)
        total += sum(prior.penalty(values.omega) for prior in self.omega)
        return float(total + sum(prior.penalty(values.sigma) for prior in self.sigma))


def read_parameters(stream: Stream) -> tuple[Declarations, Prior | None]:
    """The model's parameters, and their prior.

    A prior's values are in ``$THETAP`` and its kin, or in the older way follow the model's own in ``$THETA``,
    ``$OMEGA`` and ``$SIGMA``, where the counts in ``$PRIOR`` tell them apart.
    """
    thetas = read_thetas(stream.all("THETA"))
    omegas = read_blocks(stream.all("OMEGA") or _implied(stream, "OMEGA"))
    sigmas = read_blocks(stream.all("SIGMA") or _implied(stream, "SIGMA"))
    if omegas and all(block.fixed and np.all(np.diag(block.values) == NO_BOUND) for block in omegas):
        raise StreamError("Unconstrained ETAs, which OMEGAs of 1E6 FIXED ask for, are not supported.", omegas[0].line)
    record = stream.one("PRIOR")
    if record is None:
        for stray in stream.all(*PRIORS):
            raise StreamError(f"${stray.name} needs the record $PRIOR NWPRI.", stray.line)
        return Declarations(rescaled(stream, thetas, 0), Matrix(tuple(omegas)), Matrix(tuple(sigmas))).labelled(), None

    counts = _counts(record)
    line = record.line
    n_theta = counts.get("NTHETA", len(thetas))
    if n_theta > len(thetas):
        raise StreamError(f"NTHETA={n_theta}, but there are {len(thetas)} THETAs.", line)
    more_thetas = thetas[n_theta:] + read_thetas(stream.all("THETAP"))
    omegas, more_omegas = _divided(omegas, counts.get("NETA"), "NETA", line)
    sigmas, more_sigmas = _divided(sigmas, counts.get("NEPS") or None, "NEPS", line)
    n_means = counts.get("NTHP", len(more_thetas) if stream.all("THETAP") else 0)
    own_thetas = rescaled(stream, thetas[:n_theta], n_means)
    declarations = Declarations(own_thetas, Matrix(tuple(omegas)), Matrix(tuple(sigmas))).labelled()

    means = more_thetas[:n_means]
    variances, omega_modes = _divided(more_omegas + read_blocks(stream.all("THETAPV")), n_means, "NTHP", line)
    omega_modes += read_blocks(stream.all("OMEGAP"))
    sigma_modes = more_sigmas + read_blocks(stream.all("SIGMAP"))
    dfs = more_thetas[n_means:] + read_thetas(stream.all("OMEGAPD")) + read_thetas(stream.all("SIGMAPD"))
    covariance = Matrix(tuple(variances)).values
    if len(means) != n_means or n_means > n_theta or not np.all(np.diag(covariance) > 0):
        raise StreamError("Each THETA with a prior needs a prior value and a positive variance.", line)
    n_blocks = sum(not block.same for block in (*omega_modes, *sigma_modes))
    if len(dfs) != n_blocks:
        raise StreamError(f"The prior has {n_blocks} blocks, and degrees of freedom for {len(dfs)}.", line)
    if not means and not n_blocks:
        raise StreamError("The prior has no values. Give $THETAP and $THETAPV, or NTHETA, NETA, NTHP and NETP.", line)
    omega_priors = _block_priors(omega_modes, dfs, declarations.omega)
    sigma_priors = _block_priors(sigma_modes, dfs[len(omega_priors) :], declarations.sigma)
    return declarations, Prior(np.array([mean.value for mean in means]), covariance, omega_priors, sigma_priors, line)


def _implied(stream: Stream, name: str) -> list[Record]:
    """For an ``$OMEGA`` or ``$SIGMA`` that is left out: a diagonal record without values, for the code's effects."""
    code = "\n".join(record.without_comments for record in stream.all("PK", "ERROR", "PRED")).upper()
    largest = dict.fromkeys(("ETA", "EPS", "ERR"), 0)
    for array, subscript in _EFFECT.findall(code):
        largest[array] = max(largest[array], int(subscript))
    is_population = largest["ETA"] or largest["EPS"] or stream.all("SIGMA")
    of_errors = "EPS" if is_population else "ETA"  # which ERR stands for
    largest[of_errors] = max(largest[of_errors], largest["ERR"])
    size = largest["ETA" if name == "OMEGA" else "EPS"]
    return [Record(name, stream.line, f" DIAGONAL({size})")] if size else []


def _counts(record: Record) -> dict[str, int]:
    written = written_options(record)
    for option in written:
        if option.name.startswith("("):
            raise option.refused("A prior applies to every step, unless $ESTIMATION has NOPRIOR=1.")
    counts = {}
    options = list(
        known_options(
            written,
            ["NWPRI", "TNPRI", "DISPLAY"],
            [*_COUNTS, *_FOR_SIMULATION, "ITYP", "DISPLAY", "IFND", "MODE", "IVAR"],
            "$PRIOR",
        )
    )
    for option in options:
        if option.name == "TNPRI":
            raise option.refused("Write the prior for NWPRI.")
        if (option.name == "NPEXP" and option.whole_number() > 1) or (option.name == "ITYP" and option.whole_number()):
            raise option.refused()
        if option.name in _COUNTS:
            counts[option.name] = option.whole_number()
    if not any(option.name == "NWPRI" for option in options):
        raise StreamError("$PRIOR must name NWPRI.", record.line)
    return counts


def _divided(blocks: list[Block], size: int | None, count: str, line: int) -> tuple[list[Block], list[Block]]:
    """The blocks of the first ``size`` effects, and the rest. Each list is numbered from 0."""
    if size is None:
        return blocks, []
    ends = [0, *np.cumsum([block.size for block in blocks]).tolist()]
    if size not in ends:
        raise StreamError(f"The prior needs blocks that end after {size} effects ({count}), and none does.", line)
    k = ends.index(size)
    numbered = [replace(block, first=first) for block, first in zip(blocks, ends, strict=False)]
    return numbered[:k], [replace(block, first=block.first - size) for block in numbered[k:]]


def _block_priors(modes: list[Block], dfs: list[Theta], matrix: Matrix) -> tuple[BlockPrior, ...]:
    """The priors on the first blocks of the matrix. A block that is the SAME as the one before has no other."""
    priors: list[BlockPrior] = []
    first = 0
    for mode in modes:
        span = slice(first, first + mode.size)
        first = span.stop
        edges = [0, *(block.span.stop for block in matrix.blocks)]
        if span.start not in edges or span.stop not in edges:
            raise StreamError("This block of the prior matches no block of the model.", mode.line)
        if not mode.same:
            priors.append(BlockPrior(span, mode.values, dfs[len(priors)].value, mode.line))
    return tuple(priors)
