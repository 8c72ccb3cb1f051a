"""A study's folder: ``study.json`` says which study it is, and each finished replicate has a JSON file."""

from __future__ import annotations

import hashlib
import json
import warnings
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from pynlmeode.errors import DataError, DataWarning
from pynlmeode.results.saving import to_plain, write_atomically
from pynlmeode.studies.resampling.arms import COLUMNS, Arm, Record
from pynlmeode.version import __version__

FORMAT = 1


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(to_plain(value), default=repr).encode()).hexdigest()


class Checkpoint:
    """Only the process that runs the study reads and writes here, so workers need no shared disk."""

    def __init__(self, folder: str | PathLike[str]) -> None:
        self.folder, self._manifest, self._study = Path(folder), Path(folder) / "study.json", ""
        self.seed: int | None = None  # of the study that is there already
        self._identity: dict[str, str] | None = None
        if not self._manifest.is_file():
            if self.folder.exists() and (not self.folder.is_dir() or any(self.folder.glob("[!.]*"))):
                raise DataError(f"{self.folder} holds something other than a study. Give checkpoint a new folder.")
            return
        try:
            content = json.loads(self._manifest.read_bytes())
            newer, self.seed, self._identity = content["format"] > FORMAT, int(content["seed"]), dict(content["study"])
        except (ValueError, TypeError, LookupError, ArithmeticError, RecursionError) as error:
            raise DataError(f"{self._manifest} is damaged, or is not a study's. Use a new folder.") from error
        if newer:
            raise DataError(f"{self.folder} was written in a newer format. Upgrade pynlmeode to resume it.")

    def claim(self, seed: int, description: Mapping[str, Any]) -> None:
        """Begin the study here, or make sure that it is the one begun before."""
        identity = {name: _digest(part) for name, part in {**description, "seed": seed}.items()}
        self._study = _digest(identity)
        if self._identity is None:
            self.folder.mkdir(parents=True, exist_ok=True)
            content = {"pynlmeode": __version__, "format": FORMAT, "seed": seed, "study": identity}
            write_atomically(self._manifest, json.dumps(content, indent=1).encode())
        elif changed := [name for name in identity if identity[name] != self._identity.get(name)]:
            raise DataError(
                f"The checkpoint {self.folder} belongs to another study, which differs in: {', '.join(changed)}. "
                "Repeat that study's call to resume it, or give checkpoint a new folder."
            )

    def _path(self, number: int) -> Path:
        return self.folder / f"replicate-{number:06d}.json"

    def write(self, number: int, records: Sequence[Record]) -> None:
        content = {"format": FORMAT, "study": self._study, "replicate": number, "fits": records}
        write_atomically(self._path(number), json.dumps(content).encode())

    def read(self, n: int, arms: Sequence[Arm]) -> dict[int, list[Record]]:
        """Those of the first ``n`` replicates that are finished."""
        found = {}
        for number in (number for number in range(1, n + 1) if self._path(number).exists()):
            try:
                content = json.loads(self._path(number).read_bytes())
                if (content["study"], content["replicate"]) != (self._study, number):
                    raise ValueError("it is another study's")
                found[number] = [_record(plain, arm) for plain, arm in zip(content["fits"], arms, strict=True)]
            except (ValueError, TypeError, LookupError, ArithmeticError, RecursionError) as error:
                message = f"{self._path(number)} cannot be used ({error!s:.80}), so that replicate is run again."
                warnings.warn(message, DataWarning, stacklevel=3)
        return found


def _record(plain: Mapping[str, Any], arm: Arm) -> Record:
    record: Any = {name: str(plain[name]) for name in ("cause", "messages")}
    record |= {name: float(plain[name]) for name in ("llf", "evaluations", "iterations", "seconds")}
    return record | {"values": np.array(plain["values"], float).reshape(len(arm.names), len(COLUMNS)).tolist()}
