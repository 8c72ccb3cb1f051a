"""Pieces of equation text for the usual PK and PD models. Join them with ``+``.

A PK model is one input, one disposition and one elimination, in that order, so that doses without a ``CMT`` go to
the right place. It defines ``cp``. A PD piece adds ``effect``.

    equations = library.oral() + library.compartments(2) + library.linear_elimination() + library.emax()
"""

from __future__ import annotations

from pynlmeode.errors import ModelError

__all__ = [
    "compartments",
    "effect_compartment",
    "emax",
    "infusion",
    "linear_elimination",
    "michaelis_menten",
    "oral",
    "pool",
    "transit",
    "turnover",
]


def _lines(*lines: str) -> str:
    return "".join(f"{line}\n" for line in lines if line)


def oral(lag: bool = False, bioavailability: bool = False) -> str:
    """First-order absorption from ``depot`` at rate ``ka``; with ``tlag`` and ``F`` on request."""
    return _lines(
        "d/dt(depot) = -ka * depot",
        "input = ka * depot",
        "alag(depot) = tlag" * lag,
        "f(depot) = F" * bioavailability,
    )


def transit(n: int = 3) -> str:
    """Absorption through ``depot`` and ``n`` transit compartments, with mean transit time ``MTT``."""
    if not (isinstance(n, int) and 1 <= n <= 100):
        raise ModelError(f"The number of transit compartments must be a whole number from 1 to 100, not {n!r}.")
    chain = ["depot", *(f"transit{i + 1}" for i in range(n))]
    steps = (f"d/dt({chain[i + 1]}) = ktr * ({chain[i]} - {chain[i + 1]})" for i in range(n))
    return _lines(f"ktr = {n + 1} / MTT", "d/dt(depot) = -ktr * depot", *steps, f"input = ktr * {chain[-1]}")


def infusion(estimate: str | None = None) -> str:
    """Boluses and infusions straight into ``central``.

    ``estimate="rate"`` adds the parameter ``R0`` for rows with RATE -1, and ``"duration"`` adds ``D0`` for RATE -2.
    """
    extra = {None: "", "rate": "rate(central) = R0", "duration": "dur(central) = D0"}
    if estimate not in extra:
        raise ModelError(f'estimate must be "rate", "duration" or None, not {estimate!r}.')
    return _lines("input = 0", extra[estimate])


def compartments(n: int = 1) -> str:
    """``central`` with volume ``V``; a second compartment adds ``Q`` and ``VP``, a third ``Q2`` and ``VP2``."""
    if n not in (1, 2, 3):
        raise ModelError(f"The library has 1 to 3 compartments, not {n!r}.")
    flows = {f"peripheral{k}": f"Q{k} * (cp - peripheral{k} / VP{k})" for k in ("", "2")[: n - 1]}
    return _lines(
        "cp = central / V",
        " - ".join(["d/dt(central) = input - elimination", *flows.values()]),
        *(f"d/dt({state}) = {flow}" for state, flow in flows.items()),
    )


def linear_elimination() -> str:
    """Clearance ``CL``."""
    return _lines("elimination = CL * cp")


def michaelis_menten(parallel: bool = False) -> str:
    """Saturable elimination with ``Vmax`` and ``Km``; ``parallel`` adds a linear route with clearance ``CL``."""
    return _lines("elimination = Vmax * cp / (Km + cp)" + " + CL * cp" * parallel)


def effect_compartment() -> str:
    """``ce``, which follows ``cp`` at rate ``ke0``. Give ``driver="ce"`` to the PD piece."""
    return _lines("d/dt(ce) = ke0 * (cp - ce)")


def _saturation(driver: str, half: str, hill: bool) -> str:
    driver = driver if driver.isidentifier() else f"({driver})"
    return f"{driver}^gamma / ({half}^gamma + {driver}^gamma)" if hill else f"{driver} / ({half} + {driver})"


def _modulation(inhibits: bool, driver: str, hill: bool) -> str:
    sign, size, half = ("-", "Imax", "IC50") if inhibits else ("+", "Emax", "EC50")
    return f"(1 {sign} {size} * {_saturation(driver, half, hill)})"


def emax(driver: str = "cp", hill: bool = False) -> str:
    """A direct ``effect`` with ``E0``, ``Emax`` and ``EC50``; ``hill`` adds the exponent ``gamma``."""
    return _lines(f"effect = E0 + Emax * {_saturation(driver, 'EC50', hill)}")


def turnover(kind: int = 1, driver: str = "cp", hill: bool = False) -> str:
    """An indirect response ``effect`` with baseline ``E0`` and loss rate ``kout`` (Dayneka, Garg and Jusko 1993).

    Kinds 1 and 2 inhibit production and loss, with ``Imax`` and ``IC50``; 3 and 4 stimulate them, with ``Emax`` and
    ``EC50``.
    """
    if kind not in (1, 2, 3, 4):
        raise ModelError(f"The turnover models are 1 to 4, not {kind!r}.")
    drug = _modulation(kind <= 2, driver, hill)
    change = f"E0 * {drug} - effect" if kind % 2 else f"E0 - {drug} * effect"
    return _lines("effect(0) = E0", f"d/dt(effect) = kout * ({change})")


def pool(inhibits: bool = True, driver: str = "cp", hill: bool = False) -> str:
    """A precursor ``pool`` released at rate ``krel`` into ``effect`` (baseline ``E0``, loss rate ``kout``).

    The drug inhibits the release (``Imax``, ``IC50``) or stimulates it (``Emax``, ``EC50``).
    """
    return _lines(
        f"release = krel * {_modulation(inhibits, driver, hill)} * pool",
        "pool(0) = kout * E0 / krel",
        "d/dt(pool) = kout * E0 - release",
        "effect(0) = E0",
        "d/dt(effect) = release - kout * effect",
    )
