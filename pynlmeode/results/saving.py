"""A result as one gzipped JSON file. Loading builds objects from a fixed list of kinds, and executes nothing."""

from __future__ import annotations

import gzip
import json
import os
import re
import uuid
import zlib
from collections.abc import Callable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pynlmeode.errors import DataError
from pynlmeode.model.labels import LABELLING
from pynlmeode.model.model import Model
from pynlmeode.model.names import typical_spellings
from pynlmeode.model.preparation import RowChoice
from pynlmeode.problem.problem import Problem
from pynlmeode.problem.rows import Source
from pynlmeode.results.convergence import Status, history_from_plain
from pynlmeode.results.estimate import Estimate, Settings
from pynlmeode.results.frames import frame_from_plain, frame_to_plain
from pynlmeode.results.migrations import migrated_estimate, migrated_model
from pynlmeode.results.plain import from_plain, to_plain
from pynlmeode.version import __version__

FORMAT = 3  # migrations.py has what files of earlier formats need
MAX_BYTES = 2**30  # once unpacked
_COMPRESSION = 3  # gzip's level, from 1 to 9: the higher ones are slower, and gain little on columns of digits
_DECLARATION = re.compile(r"\bparameters\([^()]*\)\n")
# What unpacking a damaged file raises, and what building objects from wrong contents does.
_BAD_PACKING = (OSError, EOFError, zlib.error)
_BAD_CONTENTS = (ValueError, TypeError, LookupError, AttributeError, RuntimeError, ArithmeticError)


# Writing


def write(path: str | PathLike[str], kind: str, content: dict[str, Any]) -> None:
    """Write a result of this ``kind``, such as ``"fit"``, whose ``content`` is plain data."""
    text = json.dumps({"pynlmeode": __version__, "format": FORMAT, "kind": kind, **content}).encode()
    if len(text) > MAX_BYTES:
        raise DataError(
            f"This {kind} is past the file's limit of {MAX_BYTES:,} bytes. Make it again without the data's unused "
            "columns, or with fewer draws or imputations."
        )
    write_atomically(path, gzip.compress(text, _COMPRESSION, mtime=0))  # with no date, equal results give equal files


def model_to_plain(model: Model) -> Any:
    """A model's arguments."""
    return to_plain(model.arguments())


def fit_to_plain(
    model: Model,
    data: pd.DataFrame,
    names: list[str],
    settings: Settings,
    estimate: Estimate,
    source: Source | None = None,
) -> dict[str, Any]:
    """A fit's parts. ``names`` are its parameters', by which loading checks that the results are the model's."""
    content = {
        "model": model_to_plain(model),
        "data": frame_to_plain(data),
        "names": names,
        "settings": {name: to_plain(value) for name, value in vars(settings).items()},
        "estimate": _estimate_to_plain(estimate),
    }
    if source is not None:
        content["rows"] = to_plain(source.rows.for_other_data())  # never the rows that were left out
    return content


def _estimate_to_plain(estimate: Estimate) -> dict[str, Any]:
    """Each field by name. An array is a flat list, since its shape follows from the model and the data."""
    plain = {}
    for name, value in vars(estimate).items():
        plain[name] = to_plain(value.ravel() if isinstance(value, np.ndarray) else value)
    return plain


def write_atomically(path: str | PathLike[str], content: bytes) -> None:
    """Write beside the file and then rename, so that it is either as it was or complete. It keeps its permissions."""
    target = Path(path).resolve()
    partial = target.with_name(f".{target.name}.{uuid.uuid4().hex}")
    try:
        with partial.open("xb") as file:
            if target.exists():
                partial.chmod(target.stat().st_mode)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


# Reading


def read(path: str | PathLike[str], readers: Mapping[str, Callable[[Any, int], Any]]) -> Any:
    """The result in a file of this format or any earlier one. Its kind's reader is given the content and the format."""
    with Path(path).open("rb") as file:  # a missing file keeps its own error
        try:
            text = gzip.GzipFile(fileobj=file).read(MAX_BYTES + 1)
            if len(text) > MAX_BYTES:
                raise ValueError(f"it unpacks to more than the limit of {MAX_BYTES:,} bytes")
            content = json.loads(text)
            if content["format"] <= FORMAT:
                return readers[content["kind"]](content, content["format"])
            version = content["pynlmeode"]
        except (*_BAD_PACKING, *_BAD_CONTENTS) as error:
            raise DataError(
                f"{path} is not a fit or a posterior saved by pynlmeode, or is damaged ({error!r:.200})."
            ) from error
    raise DataError(f"{path} was saved by pynlmeode {version}, in a newer format. Upgrade to read it.")


def model_from_plain(plain: Any, file_format: int) -> Model:
    """The model that ``model_to_plain`` was given, with the rules of its file's format."""
    return migrated_model(Model(**from_plain(plain)), file_format)


def fit_from_plain(content: Mapping[str, Any], file_format: int) -> tuple[Problem, Settings, Estimate, Source]:
    """Bind the saved model to the saved data again, and give them their results."""
    model = model_from_plain(content["model"], file_format)
    settings = Settings(**{name: from_plain(value) for name, value in content["settings"].items()})
    problem = Problem(model, frame_from_plain(content["data"]), searching=settings.max_iter > 0)
    if content["names"] != problem.parameters.names:
        raise ValueError("its results are not those of its model")
    estimate = migrated_estimate(_estimate_from_plain(content["estimate"], problem), problem, settings, file_format)
    return problem, settings, estimate, _source_from_plain(content, problem)


def _estimate_from_plain(plain: Mapping[str, Any], problem: Problem) -> Estimate:
    """The estimate, with each field's type and shape checked. A field that an older file lacks has its default."""
    n_parameters = len(problem.parameters.names)
    n_subjects = problem.n_subjects
    n_effects = problem.n_effects

    def array_of(*shape: int) -> Callable[[Any], Any]:
        return lambda values: np.array(values, float).reshape(shape)

    def tuple_of(kind: Callable[[Any], Any]) -> Callable[[Any], Any]:
        return lambda values: tuple(map(kind, values))

    readers: dict[str, Callable[[Any], Any]] = {
        "values": array_of(n_parameters),
        "covariance": array_of(n_parameters, n_parameters),
        "ofv": float,
        "eta": array_of(n_subjects, n_effects),
        "eta_covariances": array_of(n_subjects, n_effects, n_effects),
        "subject_ofv": array_of(n_subjects),
        "converged": bool,
        "messages": tuple_of(str),
        "iterations": int,
        "evaluations": int,
        "attempts": tuple_of(float),
        "seconds": float,
        "status": Status,
        "history": history_from_plain,
        "at_zero": tuple_of(str),
        "df": tuple_of(float),
        "variance_factors": tuple_of(float),
        "other_optima": tuple_of(tuple_of(float)),
        "penalty": float,
        "prior_weights": tuple_of(float),
        "class_probabilities": tuple_of(float),
        "class_eta": tuple_of(float),
        "excess_curvature": tuple_of(float),
        "ofv_error": float,
        "by_default": bool,
        "phases": tuple_of(int),
        "eta_means": tuple_of(float),
    }
    return Estimate(**{name: readers[name](value) for name, value in plain.items()})


def _source_from_plain(content: Mapping[str, Any], problem: Problem) -> Source:
    """How the fit's rows were chosen. A file says so only if some could have been left out."""
    if "rows" not in content:
        return Source(problem.data, RowChoice())
    return Source(problem.data, from_plain(content["rows"]), whole=False)


# For checkpoints


def model_identity(model: Model, estimates: Mapping[str, float] | None = None) -> dict[str, Any]:
    """The arguments by which a checkpoint knows its model: text, however the model was built.

    Declarations of parameters are left out, since a checkpoint also knows its parameters by their values. A model that
    restarts from a fit's ``estimates`` has those last in its start. Existing checkpoints depend on every detail here.
    """
    identity = model.text_arguments() | {"equations": _DECLARATION.sub("", model.equations)}
    if model.preparation is not None and model.preparation.rows is None:
        del identity["preparation"]  # the columns that it adds are in the data
    identity.pop("old_rules", None)  # the format of the checkpoint, or of the fit's file, implies them
    for name in LABELLING:
        identity.pop(name, None)  # they change no number
    if not model.factors():
        identity.pop("contrasts", None)  # R's calls set them for any data with an ordered column
    if estimates is not None:
        typical = typical_spellings(model.parameters)
        restated = {typical.get(key, key) for key in estimates}
        kept = {key: value for key, value in model.start.items() if typical.get(key, key) not in restated}
        identity["start"] = kept | dict(estimates)
    return identity
