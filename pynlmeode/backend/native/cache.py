"""The disk cache of compiled kernels and models: one file of machine code for each.

numba's own cache does not do for kernels. It needs numba to be imported, it watches a function's file but not the
functions that it calls, it runs a damaged file, and it raises an error when it cannot write.

A file begins with the SHA-256 checksum of the rest. If that does not match, the kernel is compiled again.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from pynlmeode.backend.native.machine import host

# numba's settings that change the machine code, besides those of the CPU
_SETTINGS = ("NUMBA_BOUNDSCHECK", "NUMBA_OPT", "NUMBA_LOOP_VECTORIZE", "NUMBA_SLP_VECTORIZE")
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def folders() -> Iterator[Path]:
    """Where compiled kernels are looked for, in order. They are written to the first that can take them."""
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        yield Path(chosen) / "pynlmeode"
        return
    yield Path(__file__).parent / "__pycache__"
    from platformdirs import user_cache_path

    yield user_cache_path("pynlmeode", appauthor=False)


def _file_name(name: str) -> str:
    """The kernel's name, and a digest of the CPU and the settings."""
    settings = [os.environ.get(setting) for setting in _SETTINGS]
    digest = hashlib.sha256(repr((host(), settings)).encode())
    return f"{name}.{digest.hexdigest()[:12]}.kernel"


def read(name: str) -> bytes | None:
    """The machine code that was saved under this name, if there is any."""
    for folder in folders():
        try:
            content = (folder / _file_name(name)).read_bytes()
        except OSError:
            continue
        checksum, code = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
        if hashlib.sha256(code).digest() == checksum:
            return code
    return None


def save(name: str, code: bytes) -> bool:
    """Save the machine code, and say whether any folder could take it."""
    content = hashlib.sha256(code).digest() + code
    return any(_write(folder / _file_name(name), content) for folder in folders())


def _write(file: Path, content: bytes) -> bool:
    """Write the whole file or none of it, and say which. Other processes may be reading or writing it."""
    partial = file.with_suffix(f".{os.urandom(4).hex()}")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(content)
        partial.replace(file)
    except OSError:
        with suppress(OSError):
            partial.unlink()
        return False
    return True
