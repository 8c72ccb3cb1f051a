"""Damaged control streams and data files are read, or refused with one of our errors; and quickly."""

import random
import re
import shutil
import warnings

import pytest

import pynlmeode as pn

MORE = """$OMEGA BLOCK(2) SD CORR 0.1 (0.1 0.2)x1 FIX
$OMEGA BLOCK(2) SAME(2)
$PRIOR NWPRI
$THETAP (1 FIX)x2
$THETAPV BLOCK(2) VALUES(10,0) FIX
$DATA IGNORE=(WT.GT.100, ID=3) TRANSLATE=(TIME/1/3) NULL=0 RECORDS=100
$EST METHOD=IMP EONLY=1 FORMAT=,1PE13.6 FILE=raw.ext GRD=TG(1-3)
$EST METHOD=CHAIN FILE=theoph.csv NSAMPLE=2 ISAMPLE=1
$SIM (123 NEW) NSUB=2
$TABLE ID ETAS(1 TO LAST BY 2) A=IPRED BY ID FIRSTONLY FORMAT=sF9.3 FILE="a b"
"""
PIECES = [
    *"()=,;$&'\"*-.:@#\n\t 0x",
    "FIX",
    "BLOCK(2)",
    "SAME",
    "INF",
    "1E999",
    "9" * 30,
    "-1",
    "$PROB",
    "é",
    "\0",
    "٣",
]


def damaged(text, rng):
    words = re.findall(r"\w+|\W", text)
    for _ in range(rng.choice([1, 1, 2, 5])):
        k = rng.randrange(len(words))
        words[k : k + rng.choice([0, 1, 1, 3])] = rng.choice([[], [rng.choice(PIECES)], [rng.choice(words)]])
    return "".join(words)


def fuzz(folder, seeds):
    """How many of the damaged inputs were read."""
    shutil.copytree(pn.nonmem.example().parent, folder, dirs_exist_ok=True)
    stream = (folder / "run1.mod").read_text() + MORE
    data = "".join((folder / "theoph.csv").read_text().splitlines(keepends=True)[:25])
    read = 0
    for seed in seeds:
        rng = random.Random(seed)
        (folder / "run1.mod").write_text(damaged(stream, rng) if seed % 4 else stream, encoding="utf-8")
        (folder / "theoph.csv").write_text(data if seed % 4 else damaged(data, rng), encoding="utf-8")
        try:
            with warnings.catch_warnings(action="ignore", category=pn.DataWarning):
                pn.nonmem.read(folder / "run1.mod")
            read += 1
        except (pn.ModelError, pn.DataError):
            pass
        except Exception as error:
            error.add_note(f"with the seed {seed}")
            raise
    return read


def test_damage_gives_only_our_errors(tmp_path):
    assert 50 < fuzz(tmp_path, range(600)) < 550


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (";" * 1_000_001, "too long"),
        ("$THETA " + "1 " * 2001, "more than 2,000"),
        ("$OMEGA BLOCK(100000) VALUES(1, 0)", "from 1 to 500"),
        ("$OMEGA BLOCK(400) VALUES(1, 0.1)\n$OMEGA BLOCK SAME(500)", "more than 500"),
        ("$OMEGA (1)x200000", "more than 500"),
        ("$TABLE " + "(" * 500_000, "cannot be read"),
        ("$THETA " + "1" * 500_000 + ".1.", "cannot be read"),
        ("$THETA (1)x1900" + " FIX" * 1000, "More than 10 options"),
        ("$DATA IGNORE=(ID" + " " * 500_000 + ",)", "list with commas"),
        ("$DATA IGNORE=(" + "ID=0," * 2000 + ")", "more than 1,000 conditions"),
        ("$PROBLEM\n" * 1001, "more than 1,000 problems"),
        ("$EST\n" * 200, "more than 100"),
        ("$SIM (1) NSUB=1000000000", "at most"),
    ],
    ids=lambda value: value[:20],
)
def test_limits(tmp_path, text, cause):
    shutil.copytree(pn.nonmem.example().parent, tmp_path, dirs_exist_ok=True)
    (tmp_path / "run1.mod").write_text(pn.nonmem.example().read_text() + text)
    with pytest.raises(pn.ModelError, match=cause):
        pn.nonmem.read(tmp_path / "run1.mod")
