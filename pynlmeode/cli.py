"""The ``pynlmeode`` command. Each subcommand has a function that adds its parser, and one that carries it out."""

from __future__ import annotations

import argparse
import glob
import os
import sys
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from enum import IntEnum
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pynlmeode as pn
from pynlmeode.errors import DataError, ModelError

_EXIT_CODES = """exit codes (with several control streams, the first of 2, 1, 0 that applies to any):
  0    {0}
  1    {1}
  2    a control stream or its data was refused or failed, or the command is wrong
  130  interrupted"""


class Exit(IntEnum):
    SUCCESS = 0
    DOUBTFUL = 1  # a fit did not converge, or a comparison differs
    FAILURE = 2
    INTERRUPTED = 130


class Report(NamedTuple):
    """What to say of one control stream. ``complaints`` go to the standard error."""

    code: Exit
    lines: Sequence[str] = ()
    complaints: Sequence[str] = ()


def main(arguments: Sequence[str] | None = None) -> int:
    """Carry out a command line, and give its exit code."""
    parser = argparse.ArgumentParser(
        prog="pynlmeode",
        description="Nonlinear mixed-effects modelling. Without a command, it fits the theophylline example.",
        epilog="Each command has its own help: pynlmeode run --help",
    )
    parser.add_argument("--version", action="version", version=f"pynlmeode {pn.__version__}")
    parser.set_defaults(command=_example)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    _add_run(commands)
    _add_verify(commands)
    _add_compile(commands)
    options = parser.parse_args(arguments)
    try:
        return int(options.command(options))
    except KeyboardInterrupt:
        print("pynlmeode: interrupted", file=sys.stderr)
        return Exit.INTERRUPTED


def _example(options: argparse.Namespace) -> Exit:
    """The theophylline data as an ODE model, fitted by two estimators."""
    data = pn.datasets.load("theoph", events=True)
    model = pn.Model(
        "DV ~ cp",
        equations="""
            cp = central / V
            d/dt(depot)   = -ka * depot
            d/dt(central) = ka * depot - CL * cp
        """,
        random=pn.PdDiag("ka + CL + V ~ 1"),
        transform="log",
        start={"ka": 1.5, "CL": 2.7, "V": 31},
    )
    for method in ("focei", "lb"):
        print(pn.fit(model, data, method).summary(), end="\n\n")
    return Exit.SUCCESS


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1")
    return int(text)


def _stream_parser(commands: Any, name: str, summary: str, description: str, codes: Sequence[str]) -> Any:
    """The parser of a command that takes control streams. ``codes`` say what the exit codes 0 and 1 mean."""
    parser = commands.add_parser(
        name,
        help=summary,
        description=description,
        epilog=_EXIT_CODES.format(*codes),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("streams", nargs="+", metavar="STREAM", help="control streams, such as run1.mod or *.mod")
    parser.add_argument("-j", "--jobs", type=_positive, metavar="N", help="use at most N cores (default: all)")
    parser.add_argument(
        "--one-start", action="store_true", help="search only from the initial values, and try no other starts"
    )
    parser.add_argument("-q", "--quiet", action="store_true", help="print only warnings and errors")
    return parser


def _add_run(commands: Any) -> None:
    parser = _stream_parser(
        commands,
        "run",
        "run NONMEM control streams",
        "Run NONMEM control streams. For run1.mod, it writes run1.lst, .ext, .phi, .cov and .cor,\n"
        "the tables, and run1.fit, which pynlmeode.load reads. It replaces only the files that its\n"
        "own last run of that stream wrote, and writes nothing outside the output folder. Streams\n"
        "that would write files of the same name each get a folder of their own there.",
        ("every run ended, and converged", "a run did not converge; its results are written"),
    )
    parser.add_argument("-o", "--out", type=Path, metavar="FOLDER", help="where to write (default: beside each stream)")
    parser.set_defaults(command=_run)


def _add_verify(commands: Any) -> None:
    parser = _stream_parser(
        commands,
        "verify",
        "compare our results with NONMEM's own",
        "Compare our results with those that NONMEM left beside each control stream: the objective\n"
        "and the tables at its estimates, and then where a search from the initial values ends.\n"
        "It reads run1.ext (or else run1.lst), run1.phi and the tables, and writes nothing.",
        ("all that could be compared agrees", "something differs, or nothing could be compared"),
    )
    parser.add_argument("--no-search", action="store_true", help="only compare at NONMEM's estimates, which is quick")
    parser.set_defaults(command=_verify)


def _add_compile(commands: Any) -> None:
    parser = commands.add_parser(
        "compile",
        help="compile every kernel now, so that no fit has to wait for it",
        description="Compile every kernel on all the cores, and keep them for later runs: for images and clusters. "
        "The environment variable NUMBA_CACHE_DIR chooses their folder. The exit code is 2 if they cannot be saved.",
    )
    parser.set_defaults(command=_compile)


def _compile(options: argparse.Namespace) -> Exit:
    from pynlmeode.backend.native.jit import compile_all

    print("Compiling the kernels that are not ready yet.", flush=True)
    began = time.perf_counter()
    try:
        count = compile_all()
    except OSError as error:
        print(error, file=sys.stderr)
        return Exit.FAILURE
    print(f"All {count} kernels are ready, in {time.perf_counter() - began:.1f} s.")
    return Exit.SUCCESS


def _paths(patterns: Sequence[str]) -> list[Path]:
    """The files, each once. Windows leaves wildcards for the program to expand."""
    names = [name for text in patterns for name in ([] if Path(text).exists() else sorted(glob.glob(text))) or [text]]
    return list({Path(name).resolve(): Path(name) for name in names}.values())


def _output_folders(paths: list[Path], out: Path | None) -> dict[Path, Path]:
    """Where each stream's results go. Those that would write the same file get folders that are named after them."""
    from pynlmeode.interface.nonmem.execution import output_names

    folders = {path: out or path.parent for path in paths}
    files: dict[Path, set[tuple[Path, str]]] = {}
    for path, folder in folders.items():
        with suppress(ModelError, OSError):  # its own run will say so
            files[path] = {(folder.resolve(), name.lower()) for name in output_names(path)}
    writers = Counter(file for own in files.values() for file in own)
    clashing = [path for path, own in files.items() if any(writers[file] > 1 for file in own)]
    for path in clashing:
        own = Path(path.name)
        if out:  # streams from several folders may have one name
            own = path.resolve().relative_to(os.path.commonpath([other.resolve().parent for other in clashing]))
        folders[path] /= own.with_name(f"{own.name}.results")
    return folders


def _run(options: argparse.Namespace) -> Exit:
    from pynlmeode.interface.nonmem.execution import needs_another_run

    paths = _paths(options.streams)
    waiting = []
    for path in paths:
        with suppress(ModelError, OSError):
            waiting += [path] * needs_another_run(path)
    task = partial(_run_one, folders=_output_folders(paths, options.out))
    first = [path for path in paths if path not in waiting]
    return _for_each(task, [first, *([path] for path in waiting)], options)


def _run_one(path: Path, folders: dict[Path, Path], **keywords: Any) -> Report:
    from pynlmeode.interface.nonmem.execution import execute

    began = time.perf_counter()
    out = folders[path]
    outcome = execute(path, out, **keywords)
    found = "done"
    if outcome.objective is not None:
        found = f"objective {outcome.objective:.3f}" + ", NOT CONVERGED" * (not outcome.converged)
    lines = [f"{found}, in {time.perf_counter() - began:.1f} s. See {out / path.stem}.lst"]
    complaints = [f"warning: {message}" for message in outcome.warnings]
    if outcome.error:
        return Report(Exit.FAILURE, lines, [*complaints, f"error: {outcome.error}"])
    return Report(Exit.SUCCESS if outcome.converged else Exit.DOUBTFUL, lines, complaints)


def _verify(options: argparse.Namespace) -> Exit:
    return _for_each(partial(_verify_one, search=not options.no_search), [_paths(options.streams)], options)


def _verify_one(path: Path, **keywords: Any) -> Report:
    from pynlmeode.interface.nonmem.verification import verify

    found = verify(path, **keywords)
    differs = any(check.agrees is False for check in found.checks)
    verdict = "agrees with NONMEM" if found.agrees else "DIFFERS from NONMEM" if differs else "could not be judged"
    lines = [verdict, *(f"  {check}" for check in found.checks)]
    return Report(Exit.SUCCESS if found.agrees else Exit.DOUBTFUL, lines, [f"warning: {w}" for w in found.warnings])


def _attempt(task: Callable[..., Report], path: Path, **keywords: Any) -> tuple[Path, Report]:
    """One stream's fault does not stop the others."""
    try:
        return path, task(path, **keywords)
    except (ModelError, DataError, OSError) as error:
        return path, Report(Exit.FAILURE, complaints=[f"error: {error}"])
    except Exception:
        fault = f"error: pynlmeode itself failed, which is a fault of ours.\n{traceback.format_exc()}"
        return path, Report(Exit.FAILURE, complaints=[fault])


def _attempt_in(folder: Path, task: Callable[..., Report], path: Path, **keywords: Any) -> tuple[Path, Report]:
    """For a worker process, which joblib may have kept from a call in another working folder."""
    os.chdir(folder)
    return _attempt(task, path, **keywords)


def _reports(
    task: Callable[..., Report], paths: list[Path], options: argparse.Namespace
) -> Iterator[tuple[Path, Report]]:
    """Each stream's report, as it ends. One stream has all the cores as threads; several share them as processes."""
    if options.one_start:
        task = partial(task, multistart=0)
    if len(paths) <= 1 or options.jobs == 1:
        return (_attempt(task, path, threads=options.jobs, progress=not options.quiet) for path in paths)

    from joblib import Parallel, cpu_count, delayed

    cores = options.jobs or cpu_count()
    workers = min(cores, len(paths))
    calls = (delayed(_attempt_in)(Path.cwd(), task, path, threads=cores // workers, progress=False) for path in paths)
    return Parallel(workers, return_as="generator_unordered", batch_size=1)(calls)


def _for_each(task: Callable[..., Report], batches: list[list[Path]], options: argparse.Namespace) -> Exit:
    """Carry out the task for each stream, and print its report. A batch begins when the one before has ended."""
    worst = Exit.SUCCESS
    total = sum(map(len, batches))
    reports = (report for paths in batches for report in _reports(task, paths, options))
    for done, (path, report) in enumerate(reports, 1):
        for complaint in report.complaints:
            print(f"{path}: {complaint}", file=sys.stderr, flush=True)
        if report.lines and not options.quiet:
            count = f"[{done}/{total}] " * (total > 1)
            print(f"{count}{path}: " + "\n".join(report.lines), flush=True)
        worst = max(worst, report.code)
    return worst
