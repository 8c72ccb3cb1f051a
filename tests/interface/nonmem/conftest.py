import re

import pytest

import pynlmeode as pn


@pytest.fixture
def translate(tmp_path):
    """Reads the records from the code on, with this data."""

    def run(code, data):
        data.to_csv(tmp_path / "data.csv", index=False)
        head = f"$PROBLEM\n$INPUT {' '.join(data.columns)}\n$DATA data.csv IGNORE=@\n"
        (tmp_path / "run.mod").write_text(head + re.sub(r"(?m)^ +", "", code.strip()) + "\n")
        return pn.nonmem.read(tmp_path / "run.mod")

    return run
