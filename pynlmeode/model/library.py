"""Pieces of equation text for the usual PK and PD models. Join them with ``+``.

A PK model is one input, one disposition and one elimination, in that order, so that doses without a ``CMT`` go to
the right place. It defines ``cp``. A PD piece adds ``effect``. Each piece begins with a line that declares its
parameters, so they are never read from the data; a name that other equations define is not a parameter.

    equations = library.oral() + library.compartments(2) + library.linear_elimination() + library.emax()
"""

from __future__ import annotations

from itertools import pairwise

from pynlmeode.errors import ModelError
from pynlmeode.model.language.equations import declaration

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

_USUAL_TRANSITS = 3
_MOST_TRANSITS = 100


def _piece(parameters: list[str], lines: list[str]) -> str:
    """The text of these lines, after one that declares the parameters."""
    if parameters:
        lines = [declaration(*parameters), *lines]
    return "".join(f"{line}\n" for line in lines)


def oral(lag: bool = False, bioavailability: bool = False) -> str:
    """First-order absorption from ``depot`` at rate ``ka``; with ``tlag`` and ``F`` on request.

    Parameters
    ----------
    lag
        Add the lag time ``tlag``.
    bioavailability
        Add the fraction ``F``.

    Returns
    -------
    str
        Equations, to go before those of ``compartments``.

    Examples
    --------
    >>> pieces = pn.library.oral(lag=True) + pn.library.compartments(1) + pn.library.linear_elimination()
    >>> list(pn.Model("DV ~ cp", pieces).parameters)
    ['ka', 'tlag', 'V', 'CL']
    """
    parameters = ["ka"]
    lines = ["d/dt(depot) = -ka * depot", "input = ka * depot"]
    if lag:
        parameters.append("tlag")
        lines.append("alag(depot) = tlag")
    if bioavailability:
        parameters.append("F")
        lines.append("f(depot) = F")
    return _piece(parameters, lines)


def transit(n: int | None = None, estimate: bool = False) -> str:
    """Absorption through ``depot`` and ``n`` transit compartments (by default 3), with mean transit time ``MTT``.

    With ``estimate``, it is the model of Savic, Jonker, Kerbusch and Karlsson (2007): each dose passes through ``NN``
    transit compartments, which may be any real number from 0, into ``depot``, and is absorbed from there at ``ka``.

    Parameters
    ----------
    n
        The number of transit compartments.
    estimate
        Make their number a parameter.

    Returns
    -------
    str
        Equations, to go before those of ``compartments``.

    Examples
    --------
    >>> pieces = pn.library.transit(estimate=True) + pn.library.compartments(1) + pn.library.linear_elimination()
    >>> list(pn.Model("DV ~ cp", pieces).parameters)
    ['MTT', 'NN', 'ka', 'V', 'CL']
    """
    if estimate:
        if n is not None:
            raise ModelError('With estimate=True the number of compartments is a parameter. Give start={"NN": ...}.')
        return _piece(["MTT", "NN"], ["transit(depot) = NN", "mtt(depot) = MTT"]) + oral()
    if n is None:
        n = _USUAL_TRANSITS
    if not (isinstance(n, int) and 1 <= n <= _MOST_TRANSITS):
        raise ModelError(
            f"The number of transit compartments must be a whole number from 1 to {_MOST_TRANSITS}, not {n!r}."
        )
    chain = ["depot", *(f"transit{i + 1}" for i in range(n))]
    lines = [f"ktr = {n + 1} / MTT", "d/dt(depot) = -ktr * depot"]
    lines += [f"d/dt({state}) = ktr * ({previous} - {state})" for previous, state in pairwise(chain)]
    lines.append(f"input = ktr * {chain[-1]}")
    return _piece(["MTT"], lines)


def infusion(estimate: str | None = None) -> str:
    """Boluses and infusions straight into ``central``.

    Parameters
    ----------
    estimate
        ``"rate"`` adds the parameter ``R0`` for rows with RATE -1, and ``"duration"`` adds ``D0`` for RATE -2.

    Returns
    -------
    str
        Equations, to go before those of ``compartments``.

    Examples
    --------
    >>> pieces = pn.library.infusion("duration") + pn.library.compartments(1) + pn.library.linear_elimination()
    >>> list(pn.Model("DV ~ cp", pieces).parameters)
    ['D0', 'V', 'CL']
    """
    if estimate is None:
        return _piece([], ["input = 0"])
    if estimate == "rate":
        return _piece(["R0"], ["input = 0", "rate(central) = R0"])
    if estimate == "duration":
        return _piece(["D0"], ["input = 0", "dur(central) = D0"])
    raise ModelError(f'estimate must be "rate", "duration" or None, not {estimate!r}.')


def compartments(n: int = 1) -> str:
    """``central`` with volume ``V``; a second compartment adds ``Q`` and ``VP``, a third ``Q2`` and ``VP2``.

    Parameters
    ----------
    n
        1, 2 or 3.

    Returns
    -------
    str
        Equations that define ``cp``.

    Examples
    --------
    >>> pieces = pn.library.infusion() + pn.library.compartments(2) + pn.library.linear_elimination()
    >>> list(pn.Model("DV ~ cp", pieces).parameters)
    ['V', 'Q', 'VP', 'CL']
    """
    if n not in (1, 2, 3):
        raise ModelError(f"The library has 1 to 3 compartments, not {n!r}.")
    parameters = ["V"]
    central = "d/dt(central) = input - elimination"
    peripherals = []
    for k in ("", "2")[: n - 1]:
        flow = f"Q{k} * (cp - peripheral{k} / VP{k})"
        parameters += [f"Q{k}", f"VP{k}"]
        central += f" - {flow}"
        peripherals.append(f"d/dt(peripheral{k}) = {flow}")
    return _piece(parameters, ["cp = central / V", central, *peripherals])


def linear_elimination() -> str:
    """Clearance ``CL``.

    Returns
    -------
    str
        Equations, to follow those of ``compartments``.

    Examples
    --------
    >>> pieces = pn.library.infusion() + pn.library.compartments(1) + pn.library.linear_elimination()
    >>> list(pn.Model("DV ~ cp", pieces).parameters)
    ['V', 'CL']
    """
    return _piece(["CL"], ["elimination = CL * cp"])


def michaelis_menten(parallel: bool = False) -> str:
    """Saturable elimination with ``Vmax`` and ``Km``; ``parallel`` adds a linear route with clearance ``CL``.

    Parameters
    ----------
    parallel
        Add the linear route.

    Returns
    -------
    str
        Equations, to follow those of ``compartments``.

    Examples
    --------
    >>> pieces = pn.library.infusion() + pn.library.compartments(1) + pn.library.michaelis_menten()
    >>> list(pn.Model("DV ~ cp", pieces).parameters)
    ['V', 'Vmax', 'Km']
    """
    saturable = "elimination = Vmax * cp / (Km + cp)"
    if parallel:
        return _piece(["Vmax", "Km", "CL"], [f"{saturable} + CL * cp"])
    return _piece(["Vmax", "Km"], [saturable])


def effect_compartment() -> str:
    """``ce``, which follows ``cp`` at rate ``ke0``. Give ``driver="ce"`` to the PD piece.

    Returns
    -------
    str
        Equations, to follow a PK model's.

    Examples
    --------
    >>> pn.Model("DV ~ effect", pk + pn.library.effect_compartment() + pn.library.emax("ce")).states
    ('depot', 'central', 'ce')
    """
    return _piece(["ke0"], ["d/dt(ce) = ke0 * (cp - ce)"])


def _drug_effect(size: str, half: str, driver: str, hill: bool) -> tuple[list[str], str]:
    """The parameters and the text of a saturable effect, which reaches ``size / 2`` where ``driver`` is ``half``."""
    driver = driver if driver.isidentifier() else f"({driver})"
    if hill:
        return [size, half, "gamma"], f"{size} * {driver}^gamma / ({half}^gamma + {driver}^gamma)"
    return [size, half], f"{size} * {driver} / ({half} + {driver})"


def _modulation(inhibits: bool, driver: str, hill: bool) -> tuple[list[str], str]:
    """The parameters and the text of the factor by which the drug changes a rate."""
    if inhibits:
        parameters, effect = _drug_effect("Imax", "IC50", driver, hill)
        return parameters, f"(1 - {effect})"
    parameters, effect = _drug_effect("Emax", "EC50", driver, hill)
    return parameters, f"(1 + {effect})"


def emax(driver: str = "cp", hill: bool = False) -> str:
    """A direct ``effect`` with ``E0``, ``Emax`` and ``EC50``; ``hill`` adds the exponent ``gamma``.

    Parameters
    ----------
    driver
        The name of the concentration that acts.
    hill
        Add the exponent ``gamma``.

    Returns
    -------
    str
        Equations, to follow a PK model's.

    Examples
    --------
    >>> list(pn.Model("DV ~ effect", pk + pn.library.emax(hill=True)).parameters)[3:]
    ['E0', 'Emax', 'EC50', 'gamma']
    """
    parameters, effect = _drug_effect("Emax", "EC50", driver, hill)
    return _piece(["E0", *parameters], [f"effect = E0 + {effect}"])


def turnover(kind: int = 1, driver: str = "cp", hill: bool = False) -> str:
    """An indirect response ``effect`` with baseline ``E0`` and loss rate ``kout`` (Dayneka, Garg and Jusko 1993).

    Kinds 1 and 2 inhibit production and loss, with ``Imax`` and ``IC50``; 3 and 4 stimulate them, with ``Emax`` and
    ``EC50``.

    Parameters
    ----------
    kind
        1, 2, 3 or 4.
    driver
        The name of the concentration that acts.
    hill
        Add the exponent ``gamma``.

    Returns
    -------
    str
        Equations, to follow a PK model's.

    Examples
    --------
    >>> list(pn.Model("DV ~ effect", pk + pn.library.turnover(1)).parameters)[3:]
    ['E0', 'kout', 'Imax', 'IC50']
    """
    if kind not in (1, 2, 3, 4):
        raise ModelError(f"The turnover models are 1 to 4, not {kind!r}.")
    parameters, drug = _modulation(inhibits=kind in (1, 2), driver=driver, hill=hill)
    acts_on_production = kind in (1, 3)
    change = f"E0 * {drug} - effect" if acts_on_production else f"E0 - {drug} * effect"
    return _piece(["E0", "kout", *parameters], ["effect(0) = E0", f"d/dt(effect) = kout * ({change})"])


def pool(inhibits: bool = True, driver: str = "cp", hill: bool = False) -> str:
    """A precursor ``pool`` released at rate ``krel`` into ``effect`` (baseline ``E0``, loss rate ``kout``).

    The drug inhibits the release (``Imax``, ``IC50``) or stimulates it (``Emax``, ``EC50``).

    Parameters
    ----------
    inhibits
        False makes the drug stimulate the release.
    driver
        The name of the concentration that acts.
    hill
        Add the exponent ``gamma``.

    Returns
    -------
    str
        Equations, to follow a PK model's.

    Examples
    --------
    >>> pn.Model("DV ~ effect", pk + pn.library.pool()).states
    ('depot', 'central', 'pool', 'effect')
    """
    parameters, drug = _modulation(inhibits, driver, hill)
    lines = [
        f"release = krel * {drug} * pool",
        "pool(0) = kout * E0 / krel",
        "d/dt(pool) = kout * E0 - release",
        "effect(0) = E0",
        "d/dt(effect) = release - kout * effect",
    ]
    return _piece(["E0", "kout", "krel", *parameters], lines)
