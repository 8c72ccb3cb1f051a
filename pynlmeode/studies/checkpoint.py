"""A study's folder: ``study.json`` says which study it is, and each finished task has a JSON file."""

from __future__ import annotations

import hashlib
import json
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from pynlmeode.errors import DataError, DataWarning, warn
from pynlmeode.results.fit import Fit
from pynlmeode.results.frames import frame_to_plain
from pynlmeode.results.plain import to_plain
from pynlmeode.results.saving import model_identity, write_atomically
from pynlmeode.studies.arguments import whole_number
from pynlmeode.version import __version__

Key = int | str  # of a task: a replicate's number, or text that says what is fitted
FORMAT = 2  # format 1 has the same files, but its fits had other defaults: see resampling/format_1.py
_DAMAGE = (ValueError, TypeError, LookupError, ArithmeticError, RecursionError)  # what reading a damaged file raises


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(to_plain(value), default=repr).encode()).hexdigest()


class Checkpoint:
    """Only the process that runs the study reads and writes here, so workers need no shared disk.

    ``seed`` and ``format`` are those of the study that is in the folder already, if there is one.
    """

    def __init__(self, folder: str | PathLike[str]) -> None:
        self.folder = Path(folder)
        self.seed: int | None = None
        self.format = FORMAT
        self._manifest = self.folder / "study.json"
        self._identity: dict[str, str] | None = None  # a digest of each part of that study's description
        self._study = ""  # the digest of the whole, which each task's file repeats
        if self._manifest.is_file():
            self._read_manifest()
        elif self.folder.exists() and (not self.folder.is_dir() or any(self.folder.glob("[!.]*"))):
            raise DataError(f"{self.folder} holds something other than a study. Give checkpoint a new folder.")

    def _read_manifest(self) -> None:
        try:
            content = json.loads(self._manifest.read_bytes())
            self.format = int(content["format"])
            self.seed = int(content["seed"])
            self._identity = dict(content["study"])
        except _DAMAGE as error:
            raise DataError(f"{self._manifest} is damaged, or is not a study's. Use a new folder.") from error
        if self.format > FORMAT:
            raise DataError(f"{self.folder} was written in a newer format. Upgrade pynlmeode to resume it.")

    def claim(self, seed: int, description: Mapping[str, Any]) -> list[str]:
        """Begin the study here if the folder has none. Give the parts of the description in which its study differs."""
        identity = {name: _digest(part) for name, part in {**description, "seed": seed}.items()}
        if self._identity is None:
            self.folder.mkdir(parents=True, exist_ok=True)
            content = {"pynlmeode": __version__, "format": self.format, "seed": seed, "study": identity}
            write_atomically(self._manifest, json.dumps(content, indent=1).encode())
            self._identity = identity
        self._study = _digest(self._identity)
        return [name for name in identity if identity[name] != self._identity.get(name)]

    def begin(self, seed: int, description: Mapping[str, Any]) -> None:
        """``claim`` the folder, and refuse if it is another study's."""
        if differences := self.claim(seed, description):
            raise self.refusal(differences)

    def refusal(self, differences: Sequence[str]) -> DataError:
        """The error for a call that is not the one that began this study."""
        return DataError(
            f"The checkpoint {self.folder} belongs to another study, which differs in: {', '.join(differences)}. "
            "Repeat that study's call to resume it, or give checkpoint a new folder."
        )

    def _path(self, key: Key) -> Path:
        name = f"replicate-{key:06d}" if isinstance(key, int) else f"fit-{_digest(key)[:16]}"
        return self.folder / f"{name}.json"

    def write(self, key: Key, result: Any) -> None:
        """Keep a finished task's result."""
        content = {"format": self.format, "study": self._study, "replicate": key, "fits": result}
        write_atomically(self._path(key), json.dumps(content).encode())

    def read(self, keys: Iterable[Key], checked: Callable[[Any], Any]) -> dict[Key, Any]:
        """The results of those of these tasks that are finished, each passed through ``checked``."""
        found = {}
        for key in keys:
            path = self._path(key)
            if not path.exists():
                continue
            try:
                content = json.loads(path.read_bytes())
                if content["study"] != self._study or content["replicate"] != key:
                    raise ValueError("it is another study's")
                found[key] = checked(content["fits"])
            except _DAMAGE as error:
                warn(f"{path} cannot be used ({error!s:.80}), so that part of the study is run again.", DataWarning)
        return found


def begun(folder: str | PathLike[str] | None, description: Callable[[], Mapping[str, Any]]) -> Checkpoint | None:
    """The checkpoint of a study that draws no random numbers, claimed for it; None if no folder is given."""
    if folder is None:
        return None
    checkpoint = Checkpoint(folder)
    checkpoint.begin(0, description())
    return checkpoint


def describe_fit(fit: Fit) -> dict[str, Any]:
    """The parts of a study's description that say which fit it starts from."""
    return {
        "data": frame_to_plain(fit.data),
        "model": model_identity(fit.initial_model),
        "parameter values": fit.estimate.values.tolist(),
        "methods and options": vars(fit.settings),
    }


def study_seed(seed: int | None, checkpoint: Checkpoint | None) -> int:
    """The user's seed; or else that of the study that is resumed; or else a new one."""
    if seed is None:
        seed = checkpoint.seed if checkpoint and checkpoint.seed is not None else secrets.randbits(32)
    return whole_number(seed, "seed", 0)
