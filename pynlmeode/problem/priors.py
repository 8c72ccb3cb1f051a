"""From the user's ``priors``, whose keys name parameters and scales, to the prior of each parameter."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pynlmeode.errors import ModelError
from pynlmeode.model.covariance import PdSymm
from pynlmeode.model.language.formula import split
from pynlmeode.model.language.parser import suggest
from pynlmeode.model.names import spread_name, squeezed
from pynlmeode.model.priors import Flat, Gamma, InverseWishart, JointNormal, Prior
from pynlmeode.model.transforms import LOG, Kind
from pynlmeode.problem.blocks import Block
from pynlmeode.problem.parameters import Parameters

# A key may be a function of a parameter, as "precision(sigma)" is. All but the logarithm are powers of an SD.
_FUNCTION_KEY = re.compile(r"(precision|var|cov|log)\((.+)\)")
_POWERS_OF_SD = {"precision": -2, "var": 2, "cov": 2}


@dataclass(frozen=True)
class ScaledPrior:
    """A prior for one parameter, and the scale on which it is given.

    It is a prior for the parameter's natural value to this ``power``; or, if ``transformed``, for the value on the
    parameter's unbounded scale, such as log(CL).
    """

    prior: Prior
    transformed: bool = False
    power: int = 1


FLAT = ScaledPrior(Flat())


class Priors:
    """The priors that the user gave for one model's parameters.

    ``scalars`` has the priors for single parameters by name, and ``matrices`` those for whole blocks of Omega. A key
    that names nothing here is no error yet, since it may belong to another stage of a sequential analysis: call
    ``refuse_unused`` when every stage has been read.
    """

    def __init__(
        self,
        parameters: Parameters,
        priors: Mapping[str, Any] | None,
        aliases: Mapping[str, str] | None = None,
        as_penalty: bool = False,
    ) -> None:
        """With ``aliases``, which maps other names to the parameters' own, only those other names are looked for.

        ``as_penalty`` is for a likelihood fit. Priors may then be correlated, and a held parameter keeps its own.
        """
        self.as_penalty = as_penalty
        if priors is None:
            priors = {}
        if not isinstance(priors, Mapping):
            raise ModelError('priors is a dict by parameter name, such as {"log(CL)": pn.Normal(1, 0.5)}.')
        self.parameters = parameters
        self.scalars: dict[str, ScaledPrior] = {}
        self.matrices: dict[Block, InverseWishart] = {}
        self.used_keys: set[str] = set()  # those that name a free parameter
        self.held_keys: set[str] = set()  # those that name only held ones
        self._aliases = aliases
        self._entries = {entry.name: entry for entry in parameters.table}
        self._key_of: dict[str, str] = {}  # by parameter: the key that gave it its prior
        self._n_named: dict[str, int] = {}  # by key: how many parameters it names

        for key, prior in priors.items():
            self._add(key, prior)
        if not as_penalty:
            self._refuse_correlated()
        for block in self.matrices:
            for name in block.names:
                del self.scalars[name]
                key = self._key_of[name]
                if self._n_named[key] < len(block.names):
                    raise ModelError(f"priors names {key!r}, which an InverseWishart already covers.")

    def for_omega(self, block: Block, k: int) -> ScaledPrior | None:
        """The prior given for a block's k-th SD or correlation, or for any that is the same parameter."""
        tied = tied_names(block, k)
        given = {self.scalars[name] for name in tied if name in self.scalars}
        if len(given) > 1:
            raise ModelError(f"{' and '.join(tied)} are one parameter, but have different priors.")
        return given.pop() if given else None

    def correlation(self, names: Sequence[str]) -> NDArray:
        """The correlation matrix of the priors of these parameters, each of which is a ``JointNormal``."""
        keys = [self._key_of[name] for name in names]
        listed = np.zeros((len(names), len(names)))
        for row, name in enumerate(names):
            prior = self.scalars[name].prior
            assert isinstance(prior, JointNormal)
            if keys.count(keys[row]) > 1:
                raise ModelError(f"priors names {keys[row]!r}, which is several parameters here, in a joint prior.")
            correlations = dict(prior.correlations)
            listed[row] = [correlations.get(key, 0.0) for key in keys]
        # Priors from different fits may list each other's keys, but then with different numbers.
        matrix = np.eye(len(names)) + np.where(np.isclose(listed, listed.T, atol=0), listed, 0.0)
        if np.any(np.linalg.eigvalsh(matrix) <= 0):
            raise ModelError(f"The correlations of the priors for {', '.join(keys)} are not a correlation matrix.")
        return matrix

    def _refuse_correlated(self) -> None:
        joint = [name for name, scaled in self.scalars.items() if isinstance(scaled.prior, JointNormal)]
        if np.tril(self.correlation(joint), -1).any():
            raise ModelError(
                f"The sampler cannot take correlated priors, as those of {', '.join(joint)} are. Make them with "
                "as_priors(names, correlated=False), or give them to pn.fit."
            )

    def _add(self, key: Any, prior: Any) -> None:
        if not (isinstance(key, str) and isinstance(prior, Prior | InverseWishart)):
            raise ModelError(
                f"priors[{key!r}] must be a Uniform, Normal, HalfNormal, Gamma or InverseWishart, not {prior!r}."
            )
        by_name = self._read_matrix(key, prior) if isinstance(prior, InverseWishart) else self._read_scalar(key, prior)
        if not by_name:
            return
        if all(self._entries[name].held for name in by_name):
            self.held_keys.add(key)
            if not self.as_penalty:
                return
        else:
            self.used_keys.add(key)
        self._n_named[key] = len(by_name)
        for name, scaled in by_name.items():
            rival = self._key_of.get(name)
            if rival is not None and self._n_named[rival] == len(by_name):
                raise ModelError(f"priors has both {rival!r} and {key!r}. Give {name} one prior.")
            if rival is None or len(by_name) < self._n_named[rival]:  # sigma[1] overrides sigma
                self._key_of[name] = key
                self.scalars[name] = scaled

    def _look_up(self, spelling: str) -> list[str]:
        """The parameters that this spelling names; a typical value on its transformed scale is given by its label."""
        if self._aliases is None:
            return self.parameters.spellings.named(spelling)
        return [self._aliases[spelling]] if spelling in self._aliases else []

    def _read_scalar(self, key: str, prior: Prior) -> dict[str, ScaledPrior]:
        """The prior under the name of each parameter that the key names."""
        for name, parameter in self.parameters.model.parameters.items():
            entry = self._entries.get(name)
            has_lost_label = entry is not None and entry.label != parameter.label  # as a held constant has
            if has_lost_label and self._aliases is None and squeezed(key) == squeezed(parameter.label):
                return {name: ScaledPrior(prior, transformed=True)}

        by_label = {entry.label: entry.name for entry in self.parameters.table if entry.label != entry.name}
        named = self._look_up(key)
        if named:
            return {by_label.get(name, name): ScaledPrior(prior, transformed=name in by_label) for name in named}

        match = _FUNCTION_KEY.fullmatch(key.strip())
        if not match:
            return {}
        function, argument = match.groups()
        entries = [self._entries[name] for name in self._look_up(argument) if name in self._entries]
        # A held residual parameter has lost its transform.
        positive = [e for e in entries if e.kind is not Kind.FIXED and (e.scale is LOG or (e.held and e.endpoint >= 0))]
        if function == "log":
            transforms = self.parameters.transforms
            logged = [e.name for e in positive if e.kind is Kind.SD or e.held or transforms[e.name] is LOG]
            return dict.fromkeys(logged, ScaledPrior(prior, transformed=True))
        sds = [entry.name for entry in positive] or self._look_up(f"sd({argument})")  # var(sigma), or else var(CL)
        return dict.fromkeys(sds, ScaledPrior(prior, power=_POWERS_OF_SD[function]))

    def _read_matrix(self, key: str, prior: InverseWishart) -> dict[str, ScaledPrior]:
        """Note the prior in ``matrices``, and give a placeholder for each SD and correlation that it covers."""
        match = _FUNCTION_KEY.fullmatch(key.strip())
        if not (match and match[1] == "cov"):
            raise ModelError(f'An InverseWishart is a prior for a covariance, such as "cov(CL, V)"; not for {key!r}.')
        effects, *level = split(match[2], "|")
        found = [self._look_up(spread_name("sd", [effect], " | ".join(level))) for effect in split(effects, ",")]
        if not all(found):
            return {}
        sds = [name for (name,) in found]
        if len(prior.scale) != len(sds):
            raise ModelError(f"The InverseWishart for {key!r} needs a {len(sds)} by {len(sds)} scale.")

        block = self.parameters.blocks[self._entries[sds[0]].block]
        if len(sds) == 1 and not block.pairs:  # in one dimension, it is a gamma prior on the precision
            gamma = Gamma(prior.df / 2, prior.scale[0][0] / 2)
            return {sds[0]: ScaledPrior(gamma, power=_POWERS_OF_SD["precision"])}

        block_sds = block.names[: block.size]
        if sorted(sds) != sorted(block_sds) or not isinstance(block.structure, PdSymm):
            raise ModelError(
                f"{key!r} must list all the effects of one PdSymm block. That of {sds[0]} is a "
                f"{type(block.structure).__name__} of {', '.join(effect.name for effect in block.effects)}."
            )
        bounds = self.parameters.resolve(self.parameters.model.bounds, "bounds")
        if not self.as_penalty and (block.held.any() or any(name in bounds for name in block.names)):
            raise ModelError(f"An InverseWishart cannot serve {key!r}, which has entries held or bounded.")
        order = [sds.index(name) for name in block_sds]
        self.matrices[block] = replace(prior, scale=np.array(prior.scale)[np.ix_(order, order)])
        return dict.fromkeys(block.names, FLAT)


def tied_names(block: Block, k: int) -> list[str]:
    """The names of a block's k-th parameter: all its SDs, or all its correlations, if the structure shares them."""
    if not block.structure.shared:
        return [block.names[k]]
    return block.names[: block.size] if k < block.size else block.names[block.size :]


def refuse_unused(priors: Mapping[str, Any] | None, *stages: Priors) -> None:
    """Refuse a key that names no free parameter in any stage."""
    for key in priors or ():
        if any(key in stage.used_keys for stage in stages):
            continue
        if any(key in stage.held_keys for stage in stages):
            raise ModelError(f"priors names {key!r}, which is held. Leave out the prior, or the hold.")
        names = list(dict.fromkeys(name for stage in stages for name in stage.parameters.names))
        raise ModelError(
            f"priors names {key!r}, which is not a parameter.{suggest(key, names)} They are {names}. An SD "
            'may also be named as in "precision(sigma)" or "var(CL)", and a block as in "cov(CL, V)".'
        )
