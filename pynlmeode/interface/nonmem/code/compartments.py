"""``$SUBROUTINES`` and ``$MODEL``: which ADVAN and TRANS are used, and the compartments that there are."""

from __future__ import annotations

import re
from dataclasses import dataclass

from pynlmeode.interface.nonmem.options import Option, known_options, unquoted, written_options
from pynlmeode.interface.nonmem.records import Record, Stream, StreamError, expanded
from pynlmeode.model.language.system import MAX_STATES

LIBRARY = {
    1: ("central",),
    2: ("depot", "central"),
    3: ("central", "peripheral"),
    4: ("depot", "central", "peripheral"),
    10: ("central",),
    11: ("central", "peripheral", "peripheral2"),
    12: ("depot", "central", "peripheral", "peripheral2"),
}
OUTPUT = "output"  # the name of the output compartment
GENERAL_LINEAR = (5, 7)
DIFFERENTIAL = (6, 8, 9, 13, 14, 15)  # these differ only in their integrators
_TRANSLATORS = {1: (1, 2), 2: (1, 2), 3: (1, 3, 4, 5, 6), 4: (1, 3, 4, 5, 6), 11: (1, 4, 6), 12: (1, 4, 6)}

_TOLERANCES = ("TOL", "ATOL", "SSTOL", "SSATOL", "TOLC", "ATOLC", "SSTOLC", "SSATOLC")
_USERS_ROUTINES = ["PK", "ERROR", "DES", "AES", "PRED", "MODEL", "INFN", "MIX", "PRIOR", "CRIT", "CONTR", "CCONTR"]
_USERS_ROUTINES += ["CONPAR", "USMETA", "SPTWO", "THETAI", "THETAR", "OTHER"]
_COUNTS = ("NCOMPARTMENTS", "NCOMPS", "NCM")
_ATTRIBUTES = ("INITIALOFF", "NOOFF", "NODOSE", "EQUILIBRIUM", "EXCLUDE", "DEFOBSERVATION", "DEFDOSE")
_COMPARTMENT = re.compile(r"\bCOM[A-Z]*\b(?:\s*=?\s*\(([^()]*)\)|\s*=\s*([^\s,]+))?")
_WORD = re.compile(r""""[^"]*"|'[^']*'|[^\s,]+""")
_RESERVED_NAMES = ("t", "pi", OUTPUT, "and", "or", "not")


@dataclass(frozen=True)
class Compartments:
    """Compartments are counted from 1. The output compartment comes after these, and is ``states[-1]``.

    labels: as ``$MODEL`` has them. states: their names in the model. line: that of ``$SUBROUTINES``.
    """

    advan: int
    trans: int
    line: int
    labels: tuple[str, ...]
    states: tuple[str, ...]
    default_dose: int
    default_observation: int
    initially_off: frozenset[int]

    @property
    def output(self) -> int:
        """The number of the output compartment."""
        return len(self.states)


def read_compartments(stream: Stream) -> Compartments:
    """The compartments of a problem that uses PREDPP."""
    records = stream.required("SUBROUTINES")
    line = records[0].line
    advan, trans = _routines(records)
    if advan in LIBRARY:
        described = [(name.upper(), {"INITIALOFF"} if name == "depot" else set()) for name in LIBRARY[advan]]
    elif advan in (*GENERAL_LINEAR, *DIFFERENTIAL):
        described = _described(stream.required("MODEL"))
    else:
        raise StreamError(f"ADVAN{advan} is not supported. ADVAN 1 to 15 are, without delays.", line)
    if trans not in _TRANSLATORS.get(advan, (1,)):
        raise StreamError(f"ADVAN{advan} cannot be used with TRANS{trans}.", line)

    def having(attribute: str) -> list[int]:
        return [k for k, (_, attributes) in enumerate(described, 1) if attribute in attributes]

    labels = tuple(label for label, _ in described)
    dosable = [k for k in range(1, len(labels) + 1) if k not in having("NODOSE")]
    depots = [k for k in dosable if labels[k - 1] == "DEPOT"]
    centrals = [k for k, label in enumerate(labels, 1) if label == "CENTRAL"]
    return Compartments(
        advan=advan,
        trans=trans,
        line=line,
        labels=labels,
        states=(*_state_names(labels), OUTPUT),
        default_dose=[*having("DEFDOSE"), *depots, *dosable, 1][0],
        default_observation=[*having("DEFOBSERVATION"), *centrals, 1][0],
        initially_off=frozenset([*having("INITIALOFF"), len(labels) + 1]),
    )


def subroutine_options(records: list[Record]) -> list[Option]:
    """The options of ``$SUBROUTINES``, which must name no routine of the user's."""
    with_values = ("ADVAN", "TRANS", "SS", *_TOLERANCES, "SUBROUTINES", *_USERS_ROUTINES)
    options = list(known_options(written_options(*records), ("DP", "LIBRARY"), with_values, "$SUBROUTINES"))
    for option in options:
        if option.name in _USERS_ROUTINES:
            raise option.refused("A user's own Fortran subroutine cannot be run.")
    return options


def _routines(records: list[Record]) -> tuple[int, int]:
    """The numbers of the ADVAN and of the TRANS."""
    numbers = {"TRANS": 1}
    for option in subroutine_options(records):
        if option.name in ("ADVAN", "TRANS"):
            number = option.text.upper().removeprefix(option.name)
            if not re.fullmatch("[0-9]{1,2}", number):
                raise option.refused("A user's own Fortran subroutine cannot be run.")
            numbers[option.name] = int(number)
    if "ADVAN" not in numbers:
        raise StreamError("$SUBROUTINES names no ADVAN.", records[0].line)
    return numbers["ADVAN"], numbers["TRANS"]


def _described(records: list[Record]) -> list[tuple[str, set[str]]]:
    """The label and the attributes of each compartment in ``$MODEL``."""
    described = []
    count = 0
    for record in records:
        text = record.without_comments.upper()
        for found in _COMPARTMENT.finditer(text):
            described.append(_compartment(found[1] or found[2] or "", record.line + text.count("\n", 0, found.start())))
        rest = Record(record.name, record.line, _COMPARTMENT.sub(lambda found: "\n" * found[0].count("\n"), text))
        with_values = (*_COUNTS, "NPARAMETERS", "NPARAMS", "NEQUILIBRIUM", "I_SS", "LINK")
        for option in known_options(written_options(rest), (), with_values, "$MODEL"):
            if option.name in _COUNTS:
                count = option.whole_number(1)
            elif option.name == "LINK" or (option.name in ("NEQUILIBRIUM", "I_SS") and option.whole_number()):
                raise option.refused()
    if not 0 < max(count, len(described)) < MAX_STATES or 0 < count < len(described):
        message = f"$MODEL needs from 1 to {MAX_STATES - 1} compartments, and no more than its NCOMPARTMENTS."
        raise StreamError(message, records[0].line)
    return [*described, *[("", set[str]())] * (count - len(described))]


def _compartment(text: str, line: int) -> tuple[str, set[str]]:
    words = _WORD.findall(text)
    attributes = {expanded(word, _ATTRIBUTES) or "" for word in words}
    labels = [unquoted(word) for word in words if expanded(word, _ATTRIBUTES) is None]
    if len(labels) > 1:
        raise StreamError(f"{labels[1][:30]} is not one of the attributes {', '.join(_ATTRIBUTES)}.", line)
    for attribute in attributes & {"EQUILIBRIUM", "EXCLUDE"}:
        raise StreamError(f"A compartment with the attribute {attribute} is not supported.", line)
    return (labels[0] if labels else ""), attributes


def _state_names(labels: tuple[str, ...]) -> list[str]:
    """In lower case, unlike the code's variables. ``comp3`` stands in for a label that cannot serve."""
    names = []
    for number, label in enumerate(labels, 1):
        name = label.lower()
        is_usable = re.fullmatch(r"(?!comp\d+$)[a-z]\w*", name) and labels.count(label) == 1
        names.append(name if is_usable and name not in _RESERVED_NAMES else f"comp{number}")
    return names
