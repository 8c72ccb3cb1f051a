"""The label and unit of each estimated parameter, from those that the model gives its names."""

from __future__ import annotations

from pynlmeode.model.labels import Description, describe, describe_parameter, describe_response
from pynlmeode.model.language.expression import symbol
from pynlmeode.model.language.formula import LINEAR_PREDICTOR
from pynlmeode.model.model import Model
from pynlmeode.model.transforms import IDENTITY, Kind
from pynlmeode.problem.parameters import Entry, Parameters


def descriptions(parameters: Parameters) -> dict[str, Description]:
    """By the name of each parameter.

    A typical value has its parameter's unit. So has the SD of a random effect that is simply added to it. An additive
    residual SD has the response's, if that is not transformed. Any other has a unit only if the model names it.
    """
    model = parameters.model
    found = {}
    for entry in parameters.table:
        own = describe_parameter(model, entry.name)
        found[entry.name] = own._replace(unit=own.unit or _implied_unit(parameters, entry))
    return found


def _implied_unit(parameters: Parameters, entry: Entry) -> str:
    model = parameters.model
    if entry.name == LINEAR_PREDICTOR:
        return _typical_unit(model, LINEAR_PREDICTOR)
    if entry.kind is Kind.SD:
        effect = parameters.effects(parameters.blocks[entry.block].level)[entry.effects[0]]
        is_added = parameters.transforms[effect.parameter] is IDENTITY and not effect.column.name
        return _typical_unit(model, effect.parameter) if is_added else ""
    is_additive_sigma = entry.kind is Kind.SIGMA and model.endpoints[entry.endpoint].error == "additive"
    if is_additive_sigma or entry.kind is Kind.ADDITIVE:
        return _left_side_unit(model, entry.endpoint)
    return ""


def _typical_unit(model: Model, parameter: str) -> str:
    return _left_side_unit(model, 0) if parameter == LINEAR_PREDICTOR else describe(model, parameter).unit


def _left_side_unit(model: Model, k: int) -> str:
    """The unit of endpoint ``k``'s response; none if its formula transforms it, as in ``log(DV)``."""
    endpoint = model.endpoints[k]
    return describe_response(model, k).unit if endpoint.response is symbol(endpoint.column) else ""
