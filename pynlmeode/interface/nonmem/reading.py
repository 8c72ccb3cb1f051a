"""``read``: a problem's records, with what it takes from earlier problems and other runs, as a ``Run``."""

from __future__ import annotations

from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

from pynlmeode.errors import DataWarning, ModelError, warn
from pynlmeode.interface.nonmem import records
from pynlmeode.interface.nonmem.data import DataSet, read_data
from pynlmeode.interface.nonmem.declarations import Declarations, Values
from pynlmeode.interface.nonmem.estimation import (
    method_of,
)
from pynlmeode.interface.nonmem.options import written_options
from pynlmeode.interface.nonmem.outputs import read_results
from pynlmeode.interface.nonmem.priors import read_parameters
from pynlmeode.interface.nonmem.records import Stream, StreamError
from pynlmeode.interface.nonmem.run import Run
from pynlmeode.interface.nonmem.starting_values import (
    chained_values,
    final_estimates,
    other_run,
    source_of_estimates,
    specification_file,
)
from pynlmeode.interface.nonmem.steps import read_simulation, read_steps


@dataclass
class SoFar:
    """What the problems that have been carried out leave for the next."""

    results: Path | None = None  # the output folder
    tables: dict[str, Path] = field(default_factory=dict)  # where each is written, by the name of its file
    dataset: DataSet | None = None  # the last problem's, with any simulated values


def read_problem(
    path: Path, problems: list[Stream], number: int, estimates: Values | None, so_far: SoFar | None = None
) -> Run:
    """The problem with this number, from 1. ``estimates`` take the place of its initial values."""
    so_far = so_far or SoFar()
    stream = problems[number - 1]
    notes: list[str] = []
    steps = read_steps(stream, notes)
    simulation = read_simulation(stream)
    if simulation and simulation.only and steps:
        raise StreamError("$ESTIMATION cannot be used with ONLYSIMULATION.", steps[0].line)
    if simulation and stream.all("LEVEL"):
        raise StreamError("$SIMULATION with $LEVEL is not supported. Use pn.simulate.", simulation.line)

    declaring = problems[source_of_estimates(problems, number) - 1]
    prior = None
    if file := specification_file(declaring):
        other = other_run(file, path, so_far.results)
        declarations = other.declarations
        if estimates is None and declaring is stream:
            estimates = final_estimates(other, file)
            notes.append(f"Line {file.line}: the estimates in {other.ext_file} stand for {file}, which is not read.")
    else:
        declarations, prior = read_parameters(declaring)
    if declaring is not stream and estimates is None:
        raise StreamError(
            "$MSFI takes an earlier problem's estimates. Give them as estimates=.", stream.all("MSFI")[0].line
        )

    true_values = declarations.values
    will_search = any(step.searches for step in steps)
    if estimates is None and (simulation or not will_search):
        _refuse_guesses(declarations)
    if estimates is not None:
        declarations = declarations.at(estimates)
    elif chained := chained_values(stream, path.parent, "CHAIN", will_search and not simulation, notes):
        declarations = declarations.at(chained)
    if not (stream.all("MSFI") and simulation and not simulation.from_final):
        true_values = declarations.values
    if estimates is None and (chained := chained_values(stream, path.parent, "ESTIMATION", will_search, notes)):
        declarations = declarations.at(chained)

    dataset = _dataset(path, problems[:number], so_far)
    prior = prior if stream is declaring else None
    run = Run(path, stream, declarations, prior, dataset, steps, simulation, true_values, notes)
    _refuse_early(run)
    return run


def _refuse_guesses(declarations: Declarations) -> None:
    """A value that the control stream does not give can serve only as the start of a search."""
    parts: list[Any] = [*declarations.thetas, *declarations.omega.blocks, *declarations.sigma.blocks]
    for part in parts:
        if part.guessed:
            raise StreamError("Without a search, $THETA, $OMEGA and $SIGMA must give every value.", part.line)


def _refuse_early(run: Run) -> None:
    """Whatever cannot be done is refused before any work."""
    for step in run.steps:
        method_of(step, run.translated(run.declarations, step))
    simulation = run.simulation
    if simulation and not run.translation.can_simulate():
        raise StreamError("To simulate from a likelihood, the code must set DV where ICALL is 4.", simulation.line)
    run.table_requests  # noqa: B018


def _dataset(path: Path, problems: list[Stream], so_far: SoFar) -> DataSet:
    """That of the last of these problems. Without ``$DATA``, or with ``$DATA *``, it has that of the one before."""
    *earlier, stream = problems
    before = so_far.dataset
    has_file = [any(one.name != "*" for one in written_options(*p.all("DATA"))[:1]) for p in problems]
    has_file[0] = True
    source = max(k for k, has in enumerate(has_file) if has)

    def read_for(k: int, with_items_of: int, before: DataSet | None) -> DataSet:
        items = next((one.all("INPUT") for one in problems[with_items_of::-1] if one.all("INPUT")), [])
        own = [record for record in problems[k].records if record.name != "INPUT"]
        return read_data(Stream((*items, *own)), path.parent, before, so_far.tables)

    if before is None or not has_file[-1]:  # find where the file was left, unless that is known
        before = None
        for k in range(source):
            if has_file[k] and _files_are_one(problems[k], problems[source]):
                before = read_for(k, k, before)
            elif has_file[k]:
                before = None
    dataset = read_for(source, len(earlier), before)
    if not any(read_simulation(problem) for problem in earlier[source:]):
        return dataset
    if so_far.dataset is None:
        raise StreamError("This problem has the data that an earlier one simulates. Use pynlmeode run.", stream.line)
    return dataset.with_dv(so_far.dataset.frame["DV"].to_numpy())


def _files_are_one(first: Stream, second: Stream) -> bool:
    names = [[option.name for option in written_options(*problem.all("DATA"))[:1]] for problem in (first, second)]
    return names[0] == names[1]


def read(path: str | PathLike[str], estimates: str | PathLike[str] | None = None, *, problem: int | None = None) -> Run:
    """Read a NONMEM control stream and its data. Nothing in it is executed.

    Anything that would change the model and cannot be done raises a ``ModelError`` with its line number.

    Parameters
    ----------
    path : str or path
        The control stream. The file that ``$DATA`` names is looked for from its folder.
    estimates : str or path, optional
        NONMEM's .ext file or listing, whose final estimates then take the place of the initial values.
    problem : int, optional
        Which ``$PROBLEM``, counted from 1. The default is the first, with a warning if there are more.

    Returns
    -------
    Run
        With ``model``, ``data``, ``fit()``, ``parameters()`` and ``tables()``.

    Examples
    --------
    >>> run = pn.nonmem.read(pn.nonmem.example())
    >>> len(run.data)
    144
    """
    path = Path(path)
    problems = records.split(records.read_text(path))
    if problem is None and len(problems) > 1:
        message = (
            f"{path.name} has another problem on line {problems[1].line}. This is the first: choose with problem=."
        )
        warn(message, DataWarning)
    number = 1 if problem is None else problem
    if not (isinstance(number, int) and 1 <= number <= len(problems)):
        raise ModelError(f"problem must be from 1 to {len(problems)}, not {problem!r}.")
    values = None if estimates is None else read_results(estimates, source_of_estimates(problems, number)).values
    run = read_problem(path, problems, number, values)
    for note in run.notes:
        warn(note, DataWarning)
    return run
