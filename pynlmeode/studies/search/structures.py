"""The PK models that the structure search chooses among, put together from the library's pieces."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

from pynlmeode.model import library
from pynlmeode.model.covariance import Pd, PdBlocked, PdDiag, PdSymm
from pynlmeode.model.language.equations import parse_equations
from pynlmeode.model.language.printing import quoted
from pynlmeode.model.model import Model

INTRAVENOUS = "iv"
ZERO_ORDER = "zero-order"
TRANSIT = "transit"
SAVIC = "savic"
LINEAR = "linear"
PARALLEL = "parallel"
FIRST_TRANSITS = (1, 3, 6)  # the lengths of chain that are tried against the other kinds of absorption
MOST_TRANSITS = 12

ABSORPTIONS: dict[str, Callable[..., str]] = {
    "first-order": library.oral,
    "lag": partial(library.oral, lag=True),
    ZERO_ORDER: partial(library.infusion, estimate="duration"),
    TRANSIT: library.transit,
    SAVIC: partial(library.transit, estimate=True),
    INTRAVENOUS: library.infusion,
}
DELAYS = frozenset({"lag", ZERO_ORDER, TRANSIT})
ELIMINATIONS: dict[str, Callable[[], str]] = {
    LINEAR: library.linear_elimination,
    "michaelis-menten": library.michaelis_menten,
    PARALLEL: partial(library.michaelis_menten, parallel=True),
}
ERRORS = ("combined", "proportional", "additive")
COMPARTMENTS = (1, 2, 3)
CORRELATIONS = ("none", "clearance and volume", "all")

USUALLY_VARYING = frozenset({"ka", "MTT", "D0", "CL", "Vmax", "V"})  # the random effects that the search begins with
BIOAVAILABILITY = "parameters(F)\nf(depot) = F\n"


class Structure(NamedTuple):
    """One model. ``varying`` may also name parameters that it lacks, which then vary in a neighbour that has them."""

    absorption: str
    compartments: int
    elimination: str
    error: str
    transits: int = FIRST_TRANSITS[0]
    varying: frozenset[str] = USUALLY_VARYING
    correlation: str = "clearance and volume"  # at first; a wrong shape may otherwise win by imitating that correlation
    bioavailability: bool = False

    @property
    def equations(self) -> str:
        absorption = ABSORPTIONS[self.absorption]
        text = absorption(self.transits) if self.absorption == TRANSIT else absorption()
        if self.bioavailability:
            text += BIOAVAILABILITY
        return text + library.compartments(self.compartments) + ELIMINATIONS[self.elimination]()

    @property
    def parameters(self) -> tuple[str, ...]:
        return _declared(self.equations)

    @property
    def blocks(self) -> tuple[list[str], list[str]]:
        """The random effects that are correlated, and the independent ones."""
        varying = [name for name in self.parameters if name in self.varying]
        pair = ("V", "CL" if "CL" in varying else "Vmax")
        by_choice = {"none": [], "clearance and volume": [name for name in varying if name in pair], "all": varying}
        correlated = by_choice[self.correlation] if len(by_choice[self.correlation]) > 1 else []
        return correlated, [name for name in varying if name not in correlated]

    @property
    def n_variances(self) -> int:
        """The number of the random effects' SDs and correlations."""
        correlated, independent = self.blocks
        return len(correlated) * (len(correlated) + 1) // 2 + len(independent)

    def description(self) -> dict[str, Any]:
        """The ranking's columns. Two structures with the same description are one model."""
        correlated, independent = self.blocks
        random = [f"({', '.join(correlated)})"] if correlated else []
        return {
            "absorption": f"{TRANSIT}({self.transits})" if self.absorption == TRANSIT else self.absorption,
            "compartments": self.compartments,
            "elimination": self.elimination,
            "random": ", ".join([*random, *independent]) or "none",
            "error": self.error,
        }

    def __str__(self) -> str:
        return "; ".join(f"{name} {value}" for name, value in self.description().items())

    def model(self, response: str, **arguments: Any) -> Model:
        """The model, with automatic starts. ``arguments`` are further ones of ``Model``."""
        formula = f"{quoted(response)} ~ cp"
        return Model(formula, self.equations, random=self.random, transform="log", error=self.error, **arguments)

    @property
    def random(self) -> Pd | None:
        blocks = [kind(_formula(names)) for kind, names in zip((PdSymm, PdDiag), self.blocks, strict=True) if names]
        return PdBlocked(blocks) if len(blocks) > 1 else next(iter(blocks), None)


@cache
def _declared(equations: str) -> tuple[str, ...]:
    return parse_equations(equations).parameters


def _formula(parameters: Sequence[str]) -> str:
    return f"{' + '.join(parameters)} ~ 1"


def with_elimination(centre: Structure, elimination: str) -> Structure:
    """A second route gets no random effect at first, or it could win just by bringing one."""
    if elimination == centre.elimination:
        return centre
    rates = {"CL", "Vmax"}
    varying_rates = rates & centre.varying & set(centre.parameters)
    if elimination != PARALLEL and varying_rates:
        varying_rates = rates
    return centre._replace(elimination=elimination, varying=(centre.varying - rates) | varying_rates)


class Choices(NamedTuple):
    """What the search may choose from. It begins with the first of each."""

    absorption: Sequence[str]
    compartments: Sequence[int]
    elimination: Sequence[str]
    error: Sequence[str]

    def neighbours(self, centre: Structure, aspect: str) -> list[Structure]:
        """The structures that differ from ``centre`` in this one of ``ASPECTS``."""
        if aspect == "varying":
            return [centre._replace(varying=centre.varying ^ {name}) for name in centre.parameters]
        if aspect == "absorption":
            return self._other_absorptions(centre)
        if aspect == "elimination":
            return [with_elimination(centre, name) for name in self.elimination]
        options: Sequence[Any]
        if aspect == "correlation":
            options = CORRELATIONS
        elif aspect == "transits":
            options = [n for n in (centre.transits - 1, centre.transits + 1) if 1 <= n <= MOST_TRANSITS]
        elif aspect == "compartments":  # a third is tried only once a second has paid
            ordered = sorted(self.compartments)
            options = ordered[: ordered.index(centre.compartments) + 2]
        else:
            options = getattr(self, aspect)
        changes: list[dict[str, Any]] = [{aspect: option} for option in options]
        return [centre._replace(**change) for change in changes]

    def _other_absorptions(self, centre: Structure) -> list[Structure]:
        """Savic's model waits until a simpler delay has paid, since without one it is slow to fit and undetermined."""
        found = []
        for name in self.absorption:
            if name == TRANSIT:
                found += [centre._replace(absorption=name, transits=n) for n in (centre.transits, *FIRST_TRANSITS)]
            elif name != SAVIC or centre.absorption in DELAYS or DELAYS.isdisjoint(self.absorption):
                found.append(centre._replace(absorption=name))
        return found


# In the order in which they are settled. The curve's shape comes first, by itself: the other aspects cost more to try,
# and would make up for its faults.
SHAPE = ("absorption", "transits", "compartments")
ASPECTS = (*SHAPE, "error", "elimination", "varying", "correlation")
