"""The differential equations that PREDPP's linear models and ADVAN10 stand for, from the parameters of ``$PK``.

The relations between the parameters of each TRANS are those of NONMEM's help items TRANS2 to TRANS6.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping

from pynlmeode.interface.nonmem.code.compartments import GENERAL_LINEAR, Compartments
from pynlmeode.interface.nonmem.records import StreamError
from pynlmeode.model.language.expression import ONE, ZERO, Expr, symbol

Parameter = Callable[[str], Expr]  # the value of one of $PK's variables, which must exist
Transfers = dict[tuple[int, int], Expr]  # rate constants, by the compartments from and to

_RATE_CONSTANT = re.compile(r"K([1-9]\d*)T(\d+)|K([1-9]\d+)")


def derivatives(compartments: Compartments, parameter: Parameter, lines: Mapping[str, int]) -> list[Expr]:
    """dA/dt for each compartment. The last is all that is eliminated. ``lines`` has those of $PK's variables."""
    amounts = [symbol(name) for name in compartments.states]
    if compartments.advan == 10:
        elimination = parameter("VM") * amounts[0] / (parameter("KM") + amounts[0])
        return [-elimination, elimination]
    if compartments.advan in GENERAL_LINEAR:
        transfers = _named_transfers(compartments, parameter, lines)
    else:
        transfers = _library_transfers(compartments, parameter)
    time_scale = next((parameter(name) for name in ("TSCALE", "XSCALE") if name in lines), ONE)

    changes = [ZERO] * len(amounts)
    flows = {(i, j): time_scale * rate * amounts[i - 1] for (i, j), rate in transfers.items()}
    for (_, target), flow in flows.items():
        changes[target - 1] += flow
    for (source, _), flow in flows.items():
        changes[source - 1] -= flow
    return changes


def _named_transfers(compartments: Compartments, parameter: Parameter, lines: Mapping[str, int]) -> Transfers:
    """Those of ADVAN5 and ADVAN7: every variable named like K12, K1T2 or K10. Compartment 0 is the output."""
    transfers: Transfers = {}
    for name, line in lines.items():
        if not (found := _RATE_CONSTANT.fullmatch(name)):
            continue
        digits = found[3] or ""
        splits = [(digits[:k], digits[k:]) for k in range(1, len(digits))] or [(found[1], found[2])]
        pairs = [(int(i), int(j) or compartments.output) for i, j in splits if j == "0" or j[0] != "0"]
        pairs = [(i, j) for i, j in pairs if i < compartments.output and j <= compartments.output and i != j]
        if len(pairs) > 1:
            readings = " or ".join(f"K{i}T{j % compartments.output}" for i, j in pairs)
            raise StreamError(f"{name} is ambiguous. Write {readings}.", line)
        transfers |= dict.fromkeys(pairs, parameter(name))
    return transfers


def _library_transfers(compartments: Compartments, parameter: Parameter) -> Transfers:
    """Those of a central compartment with up to two peripheral ones, and perhaps a depot before it."""
    central = compartments.default_observation
    peripherals = list(range(central + 1, compartments.output))
    elimination, outward, inward = _disposition(compartments.trans, central, peripherals, parameter)
    transfers = {(1, central): parameter("KA")} if central > 1 else {}
    transfers[central, compartments.output] = elimination
    for peripheral, rate_out, rate_in in zip(peripherals, outward, inward, strict=True):
        transfers[central, peripheral] = rate_out
        transfers[peripheral, central] = rate_in
    return transfers


def _disposition(
    trans: int, central: int, peripherals: list[int], parameter: Parameter
) -> tuple[Expr, list[Expr], list[Expr]]:
    """The rate constants of elimination, to each peripheral compartment, and back from each."""
    if trans == 1:
        outward = [parameter(f"K{central}{k}") for k in peripherals]
        return parameter("K"), outward, [parameter(f"K{k}{central}") for k in peripherals]
    if trans == 2:
        return parameter("CL") / parameter("V"), [], []
    if trans == 3:
        volume, flow = parameter("V"), parameter("Q")
        return parameter("CL") / volume, [flow / volume], [flow / (parameter("VSS") - volume)]
    if trans == 4:
        volume = parameter(f"V{central}")
        flows = {k: parameter("Q" if len(peripherals) == 1 else f"Q{k}") for k in peripherals}
        inward = [flow / parameter(f"V{k}") for k, flow in flows.items()]
        return parameter("CL") / volume, [flow / volume for flow in flows.values()], inward

    alpha, beta = parameter("ALPHA"), parameter("BETA")
    if trans == 5:
        inward = [(parameter("AOB") * beta + alpha) / (parameter("AOB") + 1)]
    else:
        inward = [parameter(f"K{k}{central}") for k in peripherals]
    if len(peripherals) == 1:
        elimination = alpha * beta / inward[0]
        return elimination, [alpha + beta - inward[0] - elimination], inward
    gamma = parameter("GAMMA")
    k21, k31 = inward
    total = alpha + beta + gamma
    products = alpha * beta + alpha * gamma + beta * gamma
    elimination = alpha * beta * gamma / (k21 * k31)
    k13 = (products + k31 * k31 - k31 * total - elimination * k21) / (k21 - k31)
    return elimination, [total - elimination - k13 - k21 - k31, k13], inward
