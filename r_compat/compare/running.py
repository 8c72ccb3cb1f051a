"""Runs the chosen races, and prints them as Markdown."""

from __future__ import annotations

import argparse
import math
import os
import platform
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatch
from importlib.metadata import version
from pathlib import Path
from statistics import geometric_mean

import pynlmeode as pn
from r_compat import cases
from r_compat.compare.race import REPEAT_FOR, Group, Peer, PeerError, Race
from r_compat.compare.table import GROUPS

AGREE = 0.05  # between objectives
HEADER = ("Group", "Case", "Ours (s)", "Peer (s)", "Ratio", "Our objective", "Peer's objective", "Agreement")
METHOD = (
    "One thread each, with the same data and starting values. Times are CPU times of a fit with standard errors, with "
    f"no compilation. Work that takes under {REPEAT_FOR:g} s is repeated, and the least time counts. "
    "Ratio is the peer's time over ours. Objectives are -2 log-likelihood (for FOCEI, less N log 2 pi), "
    f"and agree if within {AGREE:g}."
)


def _row(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", "/") for cell in cells) + " |"


def _figure(value: float) -> str:
    return f"{value:.3g}" if value < 1000 else f"{value:.0f}"


def _objective(value: float) -> str:
    return "" if math.isnan(value) else f"{value:.3f}"


def hardware() -> str:
    listing = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", listing.read_text()) if listing.exists() else None
    processor = named[1] if named else platform.processor()
    return f"{processor}, {os.cpu_count()} cores, {platform.system()} {platform.machine()}"


def _run(race: Race, peer: Peer, installed: bool) -> tuple[list[str], float | None]:
    """A race's cells, and its ratio if both sides finished."""
    if race.reference and not cases.REFERENCE.is_dir():
        return [*[""] * 5, "no reference cases: set PYNLMEODE_REFERENCE"], None
    try:
        ours = race.ours()
    except (pn.ModelError, pn.DataError, PeerError) as error:
        return [*[""] * 5, f"our side failed: {' '.join(str(error).split())}"], None
    alone = [_figure(ours.seconds), "", "", _objective(ours.objective), ""]
    if not installed:
        return [*alone, f"{peer.name} is not installed"], None
    try:
        theirs = race.theirs(peer)
    except PeerError as error:
        return [*alone, f"{peer.name} failed: {error}"], None
    gap, ratio = ours.objective - theirs.objective, theirs.seconds / ours.seconds
    verdict = "agree" if abs(gap) <= AGREE else f"ours is {abs(gap):.2f} {'lower' if gap < 0 else 'higher'}"
    verdict = verdict if theirs.comparable else "not comparable"
    notes = [
        verdict * (not math.isnan(gap)),
        ours.note and f"ours: {ours.note}",
        theirs.note and f"peer: {theirs.note}",
    ]
    figures = [
        *map(_figure, (ours.seconds, theirs.seconds, ratio)),
        *map(_objective, (ours.objective, theirs.objective)),
    ]
    return [*figures, "; ".join(filter(None, notes))], ratio


def report(groups: Sequence[Group]) -> Iterator[str]:
    """The lines of the report, each as soon as it is known."""
    versions = {peer: peer.version() for peer in dict.fromkeys(group.peer for group in groups)}
    yield from (METHOD, "", _row(*HEADER), _row("---", "---", *["---:"] * 5, "---"))
    summary = []
    for group in groups:
        ratios = []
        for race in group.races:
            cells, ratio = _run(race, group.peer, versions[group.peer] is not None)
            ratios += [ratio] if ratio else []
            yield _row(group.name, race.name, *cells)
        figures = [_figure(find(ratios)) if ratios else "" for find in (geometric_mean, min)]
        summary.append(_row(group.name, group.title, f"{len(ratios)} of {len(group.races)}", *figures))
    yield from ("", _row("Group", "Work", "Raced", "Geometric mean", "Least"), _row("---", "---", *["---:"] * 3))
    yield from summary
    libraries = ", ".join(f"{name} {version(name)}" for name in ("numpy", "pandas", "numba"))
    yield from ("", f"- pynlmeode {pn.__version__}, Python {platform.python_version()}, {libraries}")
    for peer, found in versions.items():
        yield f"- {found or f'{peer.name} is not installed; --{peer.option} gives its command'}"
    yield f"- {hardware()}"


def main(arguments: Sequence[str] | None = None, groups: Sequence[Group] = GROUPS) -> None:
    parser = argparse.ArgumentParser("python -m r_compat.compare", description="Race pynlmeode against its peers.")
    parser.add_argument("--groups", nargs="+", choices=[group.name for group in groups], help="only these groups")
    parser.add_argument(
        "--cases", nargs="+", default=["*"], metavar="NAME", help="only these cases; * matches any text"
    )
    parser.add_argument("--skip", nargs="+", default=[], metavar="NAME", help="not these cases")
    parser.add_argument("--list", action="store_true", help="name the chosen races, and run none")
    for option, peer in {group.peer.option: group.peer for group in groups[::-1]}.items():
        variable = f"PYNLMEODE_{option.upper()}"
        text = f"the command that runs a script with {peer.name} (default: ${variable}, or {peer.command})"
        parser.add_argument(f"--{option}", default=os.environ.get(variable, peer.command), metavar="COMMAND", help=text)
    options = parser.parse_args(arguments)
    groups = [group for group in groups if group.name in (options.groups or [group.name])]
    for pattern in options.cases + options.skip:
        if not any(fnmatch(race.name, pattern) for group in groups for race in group.races):
            parser.error(f"no case matches {pattern!r}; --list names them")

    def matches(race: Race, patterns: list[str]) -> bool:
        return any(fnmatch(race.name, pattern) for pattern in patterns)

    chosen = []
    for group in groups:
        races = [race for race in group.races if matches(race, options.cases) and not matches(race, options.skip)]
        peer = replace(group.peer, command=getattr(options, group.peer.option))
        chosen += [replace(group, peer=peer, races=races)] if races else []
    listing = (f"{group.name}: {' '.join(race.name for race in group.races)}" for group in chosen)
    for line in listing if options.list else report(chosen):
        print(line, flush=True)
