"""R has no literal for an integer but ``100L``, so reticulate passes ``100`` as 100.0. Public calls accept that."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any

_INTEGER = re.compile(r"\bint\b")
_ANY_NUMBER = re.compile(r"\b(float|ArrayLike|Any)\b")  # for such an argument, 2.0 may mean something other than 2


def _as_integers(value: Any) -> Any:
    """A whole number as an int, also within a list. Anything else is left for the call itself to judge."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if type(value) in (list, tuple):
        return type(value)(map(_as_integers, value))
    return value


def _integer_arguments(function: Callable[..., Any]) -> set[str]:
    annotations = {name: str(kind) for name, kind in function.__annotations__.items() if name != "return"}
    names = {name for name, kind in annotations.items() if _INTEGER.search(kind) and not _ANY_NUMBER.search(kind)}
    return names | ({"seed"} & annotations.keys())  # which may also be a generator


def _accepting(function: Callable[..., Any], more_names: Iterable[str]) -> Callable[..., Any]:
    """The function, given ints for its arguments that are annotated so. ``**keywords`` may hold ``more_names``."""
    names = _integer_arguments(function)
    code = inspect.unwrap(function).__code__
    if code.co_flags & inspect.CO_VARKEYWORDS:
        names |= set(more_names)
    if not names:
        return function
    places = {k for k, name in enumerate(code.co_varnames[: code.co_argcount]) if name in names}

    @wraps(function)
    def accepting(*arguments: Any, **keywords: Any) -> Any:
        positional = [_as_integers(value) if k in places else value for k, value in enumerate(arguments)]
        named = {name: _as_integers(value) if name in names else value for name, value in keywords.items()}
        return function(*positional, **named)

    return accepting


def accept_whole_doubles(
    namespace: dict[str, Any], passed_on_to: Iterable[Callable[..., Any]], only: Iterable[str] = ()
) -> None:
    """Do so for the functions in a module's ``__all__``, the methods of its classes, and likewise for its modules.

    ``passed_on_to`` are the functions whose arguments others take as ``**keywords``. A name that has yet to be
    imported is passed over, to be given later in ``only``.
    """
    passed_on_to = list(passed_on_to)
    more_names = {name for function in passed_on_to for name in _integer_arguments(function)}
    for name in only or namespace.get("__all__", ()):
        found = namespace.get(name)
        if inspect.ismodule(found):
            accept_whole_doubles(vars(found), passed_on_to)
        elif inspect.isclass(found):
            _accept_in_methods(found, more_names)
        elif inspect.isfunction(found):
            namespace[name] = _accepting(found, more_names)
            if namespace[name] is not found:
                namespace[name].__module__ = namespace["__name__"]  # where pickle will look for it


def _accept_in_methods(kind: type, more_names: set[str]) -> None:
    members = {name: member for base in reversed(kind.__mro__) for name, member in vars(base).items()}
    for name, method in members.items():
        if name.startswith("_") or not inspect.isfunction(method):
            continue
        accepting = _accepting(method, more_names)
        if accepting is not method:
            setattr(kind, name, accepting)
