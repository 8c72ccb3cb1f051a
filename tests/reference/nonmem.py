"""The public NONMEM runs, which are other people's files and stay outside the project."""

import json

from tests.reference.cases import REFERENCE

CORPUS = REFERENCE.parent / "nonmem"


def index():
    """Each run's name, methods, counts and results."""
    return json.loads((CORPUS / "index.json").read_text(encoding="utf-8"))
