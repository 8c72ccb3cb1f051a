"""Reading data files as they arrive."""

from pynlmeode.data.files.reader import read

__all__ = ["read"]
