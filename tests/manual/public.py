"""The public interface, found by walking each ``__all__``. The API reference lists it, and the tests check it."""

import inspect
from functools import cached_property
from typing import Any, NamedTuple

import pynlmeode as pn
import r_compat
from pynlmeode.interface.nlme.separate_fits import NlsList
from pynlmeode.model.priors import Prior
from pynlmeode.model.structure import Structure
from pynlmeode.results.individual import Individual

NOT_PUBLIC = "for the package's own use"  # in the docstring of a method that users do not call
# Users build these classes. Any other is a result, whose methods and properties are all public.
BUILT = (pn.Model, Structure, Prior, pn.InverseWishart)
METHODS_OF_BUILT = ("update", "replace", "individualize")
RESULTS_NOT_EXPORTED = (Individual, NlsList)


class Public(NamedTuple):
    """``name`` is as users write it, and ``group`` is the module or the class that has it."""

    group: str
    name: str
    found: Any

    @property
    def is_class(self):
        return inspect.isclass(self.found)

    @property
    def is_call(self):
        """Whether users call it, as against a result's class, a property or an exception."""
        return issubclass(self.found, BUILT) if self.is_class else callable(self.found)

    @property
    def doc(self):
        return inspect.getdoc(self.found) or ""

    @property
    def arguments(self):
        """Those of a call, without ``self`` or annotations."""
        arguments = inspect.signature(self.found).parameters.values()
        return [one.replace(annotation=one.empty) for one in arguments if one.name != "self"]


def _members(kind):
    """A class's own methods and properties. Those that it has from another public class are listed there."""
    inherited = {name for base in kind.__mro__[1:] if base.__name__ in pn.__all__ for name in dir(base)}
    for name in dir(kind):
        member = inspect.getattr_static(kind, name)
        if name.startswith("_") or name in inherited or (issubclass(kind, BUILT) and name not in METHODS_OF_BUILT):
            continue
        is_listed = inspect.isfunction(member) or isinstance(member, property | cached_property)
        if is_listed and NOT_PUBLIC not in " ".join((member.__doc__ or "").split()):
            yield Public(kind.__name__, f"{kind.__name__}.{name}", member)


def _class(kind, module, name):
    members = [] if issubclass(kind, BaseException) else list(_members(kind))
    return [Public(kind.__name__ if members else module, name, kind), *members]


def _walk(module, prefix):
    for name in module.__all__:
        found = getattr(module, name)
        if inspect.ismodule(found):
            yield from _walk(found, f"{prefix}.{name}")
        elif inspect.isclass(found):
            yield from _class(found, prefix, f"{prefix}.{name}")
        elif callable(found):
            yield Public(prefix, f"{prefix}.{name}", found)


def public_names():
    """Everything public, once each."""
    found = [*_walk(pn, "pn"), *_walk(r_compat, "r_compat")]
    found += [one for kind in RESULTS_NOT_EXPORTED for one in _class(kind, "pn", kind.__name__)]
    first_names = {}
    for one in found:
        first_names.setdefault(id(one.found), one)
    return list(first_names.values())
