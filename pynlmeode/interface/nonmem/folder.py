"""The output folder. Nothing is written outside it, and no file is replaced unless the same run wrote it."""

from __future__ import annotations

import hashlib
import json
import os
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Self

from pynlmeode.interface.nonmem.options import Option
from pynlmeode.interface.nonmem.records import StreamError

_FILE_NAME = re.compile(r'[^./\\:*?"<>|\x00-\x1f][^/\\:*?"<>|\x00-\x1f]{0,119}')


def file_name(option: Option) -> str:
    """The name that ``FILE=`` gives, without any folders."""
    name = re.split(r"[/\\:]", option.text)[-1]
    if not _FILE_NAME.fullmatch(name):
        raise StreamError(f"{option} must end in a plain file name, which does not begin with a dot.", option.line)
    return name


def _digest(path: Path) -> str | None:
    if path.is_symlink() or not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class OutputFolder:
    """Where the results of the control stream called ``stem`` go.

    A hidden file there lists what that stream's last run wrote, with digests. Only those files may be replaced, and
    only while they are unchanged. As a context manager, it gathers new files apart, and moves them in at the end.
    """

    def __init__(self, path: Path, stem: str) -> None:
        self.path = path
        self._manifest = path / f".{stem}.pynlmeode"

    def own_files(self) -> set[str]:
        """The names of the files that the last run wrote, and that are as it left them."""
        try:
            listed = dict(json.loads(self._manifest.read_text(encoding="utf-8")))
        except (OSError, ValueError, TypeError):
            return set()
        names = [name for name in map(str, listed) if _FILE_NAME.fullmatch(name) and listed.get(name)]
        return {name for name in names if _digest(self.path / name) == listed[name]}

    def refuse_overwriting(self, names: Iterable[str]) -> None:
        """Raise ``FileExistsError`` if any of these names is taken by a file that is not this run's own."""
        own = self.own_files()
        if taken := sorted(name for name in names if os.path.lexists(self.path / name) and name not in own):
            raise FileExistsError(
                f"The folder {self.path.absolute()} already has {', '.join(taken)}, which pynlmeode's last run of this "
                "control stream did not write. Nothing was overwritten. Choose another folder with --out."
            )

    def __enter__(self) -> Self:
        self.path.mkdir(parents=True, exist_ok=True)
        self._staging = tempfile.TemporaryDirectory(prefix=".pynlmeode-", dir=self.path)
        return self

    def new(self, name: str) -> Path:
        """Where to write the file that is to have this name."""
        return Path(self._staging.name, name)

    def append(self, name: str, lines: Iterable[str]) -> None:
        with self.new(name).open("a", encoding="utf-8", newline="\n") as file:
            file.writelines(f"{line}\n" for line in lines)

    def publish(self) -> None:
        """Move the new files in, and remove what the last run wrote and this one did not."""
        digests = {path.name: _digest(path) for path in Path(self._staging.name).iterdir()}
        self.refuse_overwriting(digests)
        for name in self.own_files() - digests.keys():
            (self.path / name).unlink()
        self.new(self._manifest.name).write_text(json.dumps(digests, indent=1), encoding="utf-8")
        for name in (*digests, self._manifest.name):
            self.new(name).replace(self.path / name)

    def __exit__(self, *exception: object) -> None:
        self._staging.cleanup()
