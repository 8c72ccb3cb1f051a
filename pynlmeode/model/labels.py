"""The words and units that tables and figures show for a model's names. They change no number."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from pynlmeode.errors import ModelError
from pynlmeode.model.names import squeezed

if TYPE_CHECKING:
    from pynlmeode.model.model import Model

LABELLING = ("labels", "units")  # the arguments of ``Model`` that hold them
_EXPOSURES = {"cmax": "Cmax", "tmax": "tmax", "auc": "AUC", "trough": "Trough", "cmin": "Cmin"}


class Description(NamedTuple):
    """What a name stands for. ``label`` and ``unit`` are empty if the model gives none."""

    name: str
    label: str = ""
    unit: str = ""

    def with_unit(self, words: str) -> str:
        """These words, and then the unit in brackets."""
        return f"{words} ({self.unit})" if self.unit else words

    def stating(self, value: str) -> str:
        """With a value: ``Weight 70 kg``."""
        return f"{self.words} {value} {self.unit}".rstrip()

    @property
    def words(self) -> str:
        """The label, or failing that the name."""
        return self.label or self.name

    @property
    def caption(self) -> str:
        """For an axis: ``Clearance (L/h)``."""
        return self.with_unit(self.words)

    @property
    def heading(self) -> str:
        """For a table's row, where the name is needed too: ``CL: Clearance (L/h)``."""
        return self.with_unit(f"{self.name}: {self.label}" if self.label else self.name)


def checked_texts(given: Any, what: str) -> dict[str, str]:
    """The argument ``labels`` or ``units``, without the names whose text is None."""
    if given is None:
        return {}
    example = '{"CL": "L/h"}' if what == "units" else '{"CL": "Clearance"}'
    if not isinstance(given, Mapping):
        raise ModelError(f"{what} must be a dict by name, such as {example}; not {given!r}.")
    for name, text in given.items():
        if not (isinstance(name, str) and isinstance(text, str | None)):
            raise ModelError(
                f"{what} takes names and text, as in {example}; not {name!r}: {text!r}. "
                'The response of endpoint 1 is called "DV[1]".'
            )
    return {name: text for name, text in given.items() if text is not None}


def describe(model: Model, name: str, endpoint: str | None = None) -> Description:
    """A name's label and unit. For the response of one ``endpoint``, those of ``DV[1]`` come before those of ``DV``."""
    spellings = [name] if endpoint is None else [f"{name}[{endpoint}]", name]

    def find(texts: Mapping[str, str]) -> str:
        by_spelling = {squeezed(key): text for key, text in texts.items()}
        return next((by_spelling[key] for key in map(squeezed, spellings) if key in by_spelling), "")

    return Description(name, find(model.labels), find(model.units))


def describe_parameter(model: Model, name: str) -> Description:
    """An estimated parameter. In a linear model one is named after its column, whose unit is not its own."""
    described = describe(model, name)
    return described._replace(unit="") if model.is_linear else described


def describe_response(model: Model, k: int) -> Description:
    """The response column of the model's endpoint ``k``."""
    endpoint = model.endpoints[k]
    return describe(model, endpoint.column, endpoint.key)


def describe_exposure(model: Model, statistic: str, endpoint: str | None, time: str | None) -> Description:
    """A statistic of ``pn.exposure``, of the endpoint with this key. ``time`` is the time's column."""
    column = next(one.column for one in model.endpoints if one.key == endpoint)
    response_unit = describe(model, column, endpoint).unit
    time_unit = describe(model, time).unit if time else ""
    area_unit = f"{time_unit}·{response_unit}" if time_unit and response_unit else ""
    unit = {"tmax": time_unit, "auc": area_unit}.get(statistic, response_unit)
    return Description(statistic, _EXPOSURES[statistic], unit)


def for_endpoint(texts: Mapping[str, str], column: str, key: str) -> dict[str, str]:
    """Labels or units with those of the response ``column`` kept to one endpoint, for a model that joins others."""
    return {f"{name}[{key}]" if name == column else name: text for name, text in texts.items()}
