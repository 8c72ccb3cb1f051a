"""From ETAs, ``$OMEGA`` and ``$LEVEL`` to random effects at their levels of grouping.

A block with its SAME copies becomes a level of occasions within individuals, if no record uses more than one copy and
the individuals have some other effect.

Some blocks have no counterpart among a model's structures: one whose elements the code reads as OMEGA(i, j), and one of
several ETAs whose SAME copies are not occasions. Such a block is *standardised*: its ETAs are L z, where the effects z
are standard normal, and L L' is the block, with its SDs and correlations as parameters of the equations.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import chain, combinations, combinations_with_replacement, groupby

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pynlmeode.interface.nonmem.code.abbreviations import numbers_in
from pynlmeode.interface.nonmem.code.items import Items
from pynlmeode.interface.nonmem.code.leaves import element, elements
from pynlmeode.interface.nonmem.code.program import Program
from pynlmeode.interface.nonmem.code.usage import Usage
from pynlmeode.interface.nonmem.code.values import Covariances, ModelValues
from pynlmeode.interface.nonmem.declarations import Block, Matrix
from pynlmeode.interface.nonmem.records import Record, StreamError
from pynlmeode.model.covariance import Pd, PdBlocked, PdDiag, PdIdent, PdSymm, cholesky
from pynlmeode.model.language.expression import ZERO, Expr, apply, constant, symbol
from pynlmeode.model.language.formula import Terms
from pynlmeode.model.language.history import recorded
from pynlmeode.model.names import spread_name
from pynlmeode.results.fit import Fit

OCCASION = "occasion"  # the column that is added if no data item numbers the occasions

_LEVEL = re.compile(r"([A-Z]\w*)=\(([^()]*)\),?")


@dataclass
class _Family:
    """A block of OMEGA with its SAME copies.

    level: its grouping column.
    needs: (copies, places in the block, records), whether the likelihood has that ETA there.
    used: the places that any copy needs, or whose OMEGA the code reads.
    on_occasion: if the level is the occasions, the label in its column of each copy that is used.
    """

    copies: list[Block]
    level: str
    needs: NDArray
    used: list[int] = field(default_factory=list)
    on_occasion: dict[int, float] | None = None
    is_standardised: bool = False

    def places(self, copy: int) -> list[int]:
        """Those for which this copy has an effect."""
        return self.used if self.on_occasion else np.flatnonzero(self.needs[copy].any(axis=1)).tolist()

    def etas(self, copy: int) -> list[int]:
        return [self.copies[copy].first + k for k in self.places(copy)]

    @property
    def own_copies(self) -> list[int]:
        """Those that have effects of their own. On occasions, the first stands for all."""
        return [0] if self.on_occasion else np.flatnonzero(self.needs.any(axis=(1, 2))).tolist()

    @property
    def has_one_sd(self) -> bool:
        return self.is_standardised or len(self.used) == 1


class Effects:
    """The model's random effects. Making them leaves the program one ETA for each effect, and no other.

    levels: the grouping column of each ETA that is left. grouping: all those columns, outermost first.
    frame: the data, with any column of occasions.
    """

    def __init__(
        self, program: Program, usage: Usage, omega: Matrix, items: Items, levels: list[Record], values: ModelValues
    ) -> None:
        self._values = values
        self._program = program
        self._usage = usage
        self._omega = omega
        self.individual = items.individual
        self.frame = items.frame
        self._occasions: tuple[str, NDArray] | None = None  # their column, and each record's copy
        self.names: dict[int, str] = {}  # of the effect, for every ETA that has one
        self.omegas: Covariances = {}

        outer = _outer_levels(levels, program, omega)
        tied: list[list[Block]] = []
        for block in omega.blocks:
            if not block.same:
                tied.append([])
            tied[-1].append(block)
        self._families = []
        for copies in tied:
            needs = [[usage.records(element("ETA", copy.first + k)) for k in range(copy.size)] for copy in copies]
            self._families.append(_Family(copies, outer.get(copies[0].first, items.individual), np.array(needs)))
        # Occasions are a level within that of the individuals, which must therefore have an effect.
        of_individuals = [family for family in self._families if family.level == items.individual]
        if any(len(family.own_copies) == 1 for family in of_individuals):
            for family in of_individuals:
                if len(family.own_copies) > 1:
                    self._find_occasions(family)
        self.levels: dict[int, str] = {}
        meanings = {element("ETA", k): ZERO for k in range(omega.size)}
        for family in self._families:
            meanings |= self._place(family)
        program.replace(meanings)

        inner: list[str] = [self._occasions[0]] if self._occasions else []
        in_order = dict.fromkeys([*reversed(outer.values()), items.individual, *inner])
        self.grouping = [column for column in in_order if column in self.levels.values()]
        if outer:
            program.notes.append(
                "$LEVEL's ETAs are integrated over together with the individuals', where NONMEM averages them. So the "
                "objective is not NONMEM's, and the estimates differ a little."
            )

    def _place(self, family: _Family) -> dict[Expr, Expr]:
        """Give a family's ETAs their level. The result has what is to stand for each, and for its OMEGAs."""
        read = {
            leaf: (leaf.value.place[0] - copy.first, leaf.value.place[1] - copy.first)
            for leaf in elements(self._usage.nodes, "OMEGA")
            for copy in family.copies
            if copy.first <= leaf.value.place[1] <= leaf.value.place[0] < copy.first + copy.size
        }
        needed = [place for leaf, place in read.items() if self._usage.records(leaf).any()]
        family.used = sorted({*np.flatnonzero(family.needs.any(axis=(0, 2))).tolist(), *chain(*needed)})
        family.is_standardised = bool(needed) or (len(family.own_copies) > 1 and len(family.used) > 1)
        covariance = self._covariance(family, needed) if family.is_standardised else {}
        meanings = {leaf: covariance.get(place, constant(math.nan)) for leaf, place in read.items()}
        for copy in range(len(family.copies)):
            places = family.places(copy)
            stand_ins = family.etas(0 if family.on_occasion else copy)
            self.levels |= dict.fromkeys(stand_ins, family.level)
            z = {i: element("ETA", k) for i, k in zip(places, stand_ins, strict=True)}
            root = _cholesky(covariance, places) if family.is_standardised else {}
            for i, k in zip(places, family.etas(copy), strict=True):
                meanings[element("ETA", k)] = sum((root[i, j] * z[j] for j in z if j <= i), ZERO) if root else z[i]
        return meanings

    def _covariance(self, family: _Family, read: list[tuple[int, int]]) -> dict[tuple[int, int], Expr]:
        """The elements of a standardised block that are ``read``, or that join two ETAs, in terms of new parameters."""
        block = family.copies[0]
        sd = np.sqrt(np.diag(block.values))
        label = {i: self._omega.labels[block.first + i] or f"ETA{block.first + i + 1}" for i in family.used}
        names = {(i, i): self._values.add_parameter([f"sd.{label[i]}"], sd[i], block.fixed, "log") for i in family.used}
        covariance = {place: symbol(name) ** 2 for place, name in names.items()}
        pairs = {pair for copy in family.own_copies for pair in combinations(family.places(copy), 2)}
        for j, i in sorted(pairs | {(j, i) for i, j in read if j < i}):
            covariance[i, j] = ZERO
            if correlation := block.values[i, j] / (sd[i] * sd[j]):
                wanted = [f"cor.{label[j]}.{label[i]}"]
                names[i, j] = self._values.add_parameter(wanted, correlation, block.fixed, bounds=(-1, 1))
                covariance[i, j] = symbol(names[i, j]) * symbol(names[i, i]) * symbol(names[j, j])
        for copy in family.copies:
            self.omegas |= {(copy.first + i, copy.first + j): name for (i, j), name in names.items()}
        return covariance

    def _find_occasions(self, family: _Family) -> None:
        """Make the copies occasions, if the records that need them allow it."""
        needs = family.needs.any(axis=1)
        is_needed = needs.any(axis=0)
        if needs.sum(axis=0).max() > 1:
            return
        copy = needs.argmax(axis=0)
        if self._occasions is None:
            filled = pd.Series(copy).where(is_needed).groupby(self._program.dataset.individuals).bfill().ffill().bfill()
            self._occasions = self._column_of(filled.to_numpy()), filled.to_numpy()
        column, _ = self._occasions
        labels = self.frame[column].to_numpy()
        if _match(copy[is_needed], labels[is_needed]):
            family.level = column
            family.on_occasion = dict(zip(copy[is_needed].tolist(), labels[is_needed].tolist(), strict=True))

    def _column_of(self, occasions: NDArray) -> str:
        """The data item that the code tells the occasions by; or else a new column."""
        for name in self._program.dataset.frame.columns:
            is_read = self._usage.records(symbol(name)).any() or self._usage.records(recorded(name)).any()
            if is_read and name != self.individual and _match(occasions, self.frame[name].to_numpy()):
                return name
        self.frame = self.frame.assign(**{OCCASION: occasions.astype(np.int64) + 1})
        return OCCASION

    # The model's structures

    def structures(self, names: Mapping[int, str], values: ModelValues) -> dict[str, Pd]:
        """The argument ``random``, given the name of the effect of each ETA that is left. Their values are added."""
        blocks: dict[str, list[Pd]] = {column: [] for column in self.grouping}
        families = [family for family in self._families if family.own_copies]

        def kind(family: _Family) -> tuple[str, bool] | _Family:
            """Neighbours of one kind make one diagonal block."""
            is_single = len(family.used) == len(family.own_copies) == 1
            return (family.level, family.copies[0].fixed) if is_single and not family.is_standardised else family

        for key, neighbours in groupby(families, kind):
            members = list(neighbours)
            for family in members:
                self._name(family, names, values)
            etas = [k for family in members for copy in range(len(family.copies)) for k in family.etas(copy)]
            structure = PdDiag if isinstance(key, tuple) else PdIdent if key.has_one_sd else PdSymm
            blocks[members[0].level].append(structure(form=dict.fromkeys((self.names[k] for k in etas), Terms())))
        return {column: own[0] if len(own) == 1 else PdBlocked(own) for column, own in blocks.items()}

    def _name(self, family: _Family, names: Mapping[int, str], values: ModelValues) -> None:
        """Name a family's effects, SDs and correlations, and give those their values."""
        block = family.copies[0]
        group = family.level if family.level != self.grouping[0] else None
        first = [names[k] for k in family.etas(family.own_copies[0])]
        for copy in range(len(family.copies)):
            etas = family.etas(copy)
            self.names |= zip(etas, first if family.on_occasion else [names[k] for k in etas], strict=True)
        if family.is_standardised:
            values.add(spread_name("sd", first[:1], group), 1, held=True)
            return
        used = family.used
        sd = np.sqrt(np.diag(block.values))[used]
        entries = {(i, i): (spread_name("sd", [name], group), sd[i]) for i, name in enumerate(first)}
        for j, i in combinations(range(len(first)), 2):
            correlation = block.values[used[i], used[j]] / (sd[i] * sd[j])
            entries[i, j] = spread_name("cor", [first[j], first[i]], group), correlation
        for name, value in entries.values():
            values.add(name, value, held=block.fixed or value == 0)
        for start in (copy.first for copy in family.copies):
            self.omegas |= {(start + used[i], start + used[j]): name for (i, j), (name, _) in entries.items()}

    # Back to NONMEM's ETAs

    def modes(self, fit: Fit, omega: NDArray) -> tuple[NDArray, NDArray]:
        """Each individual's ETAs, and their covariance given its data.

        An ETA that the fit does not have is predicted from the others: with B = OMEGA[:, known] inv(OMEGA[known,
        known]), the mean is B eta, and the covariance is OMEGA + B (C - OMEGA[known, known]) B'.
        """
        subjects, places = self._places(fit)
        root = np.eye(len(omega))  # from the model's effects to ETAs
        for family in (family for family in self._families if family.is_standardised):
            for etas in filter(None, map(family.etas, range(len(family.copies)))):
                root[np.ix_(etas, etas)] = cholesky(omega[np.ix_(etas, etas)])
        eta = np.zeros(places.shape)
        covariances = np.zeros((*places.shape, len(omega)))
        for i, (subject, own) in enumerate(zip(subjects, places, strict=True)):
            known = np.flatnonzero(own >= 0)
            prior = omega[np.ix_(known, known)]
            regression = omega[:, known] @ np.linalg.pinv(prior, hermitian=True)
            regression[known] = np.eye(len(known))
            covariances[i] = omega
            if len(known):
                scale = root[np.ix_(known, known)]
                posterior = scale @ fit.estimate.eta_covariances[subject][np.ix_(own[known], own[known])] @ scale.T
                eta[i] = regression @ scale @ fit.estimate.eta[subject, own[known]]
                covariances[i] += regression @ (posterior - prior) @ regression.T
        return eta, covariances

    def _places(self, fit: Fit) -> tuple[NDArray, NDArray]:
        """Each individual's subject in the fit, and the place of each of its ETAs in that subject's eta, or -1."""
        first_records = self.frame[self._program.begins]
        subjects = np.zeros(len(first_records), np.int64)
        places = np.full((len(first_records), self._omega.size), -1)
        for level, column in enumerate(self.grouping):
            labels, subject, first_place = fit.problem.slots(level)
            position = {effect.name: k for k, effect in enumerate(fit.problem.parameters.effects(level))}
            for family in (family for family in self._families if family.level == column):
                for copy in range(len(family.copies)):
                    keys = first_records[self.grouping[: level + 1]]
                    if family.on_occasion is not None:
                        keys = keys.assign(**{column: family.on_occasion.get(copy, math.inf)})
                    slot = labels.get_indexer(pd.MultiIndex.from_frame(keys) if level else keys[column])
                    subjects[slot >= 0] = subject[slot[slot >= 0]]
                    for k in family.etas(copy):
                        places[:, k] = np.where(slot >= 0, first_place[slot] + position[self.names[k]], -1)
        return subjects, places


def _cholesky(covariance: Mapping[tuple[int, int], Expr], places: list[int]) -> dict[tuple[int, int], Expr]:
    """The lower triangular L with L L' = covariance."""
    root: dict[tuple[int, int], Expr] = {}
    for j, i in combinations_with_replacement(places, 2):
        rest = covariance[i, j] - sum((root[i, k] * root[j, k] for k in places if k < j), ZERO)
        root[i, j] = rest / root[j, j] if i > j else rest.args[0] if rest.op == "pow" else apply("sqrt", rest)
    return root


def _match(first: NDArray, second: NDArray) -> bool:
    """Whether each value of one array goes with one value of the other, and the other way round."""
    pairs = np.unique(np.c_[first, second], axis=0)
    return len(pairs) == len(np.unique(first)) == len(np.unique(second))


def _outer_levels(records: list[Record], program: Program, omega: Matrix) -> dict[int, str]:
    """For each ETA in ``$LEVEL``, its data item. They are in that record's order, which is innermost first."""
    levels: dict[int, str] = {}
    for record in records:
        text = re.sub(r"\s|\[[^][]*\]", "", record.without_comments.upper())
        if _LEVEL.sub("", text):
            raise StreamError("$LEVEL takes data items with their ETAs, as in SID=(3[1],4[2]).", record.line)
        for label, numbers in _LEVEL.findall(text):
            item = program.dataset.synonyms.get(label, label)
            if item not in program.dataset.frame or program.varies(symbol(item)):
                raise StreamError(f"{label} must be a data item that is constant within an individual.", record.line)
            levels |= {number - 1: item for number in numbers_in(numbers, record.line)}
        if not levels.keys() <= set(range(omega.size)):
            raise StreamError(f"$LEVEL names an ETA that is not among the {omega.size} of $OMEGA.", record.line)
    for block in omega.blocks:
        start = block.first - block.size * block.same
        if len({levels.get(k) for k in range(start, block.first + block.size)}) > 1:
            raise StreamError("The ETAs of a block must all be at one level of $LEVEL.", block.line)
    return levels
