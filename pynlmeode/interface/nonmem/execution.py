"""Running a whole control stream, and writing what NONMEM would."""

from __future__ import annotations

import os
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pynlmeode.errors import ConvergenceWarning, DataError, DataWarning, ModelError
from pynlmeode.interface.nonmem import listing, records
from pynlmeode.interface.nonmem.declarations import Values
from pynlmeode.interface.nonmem.estimation import Estimation
from pynlmeode.interface.nonmem.folder import OutputFolder, file_name
from pynlmeode.interface.nonmem.items import TableItems
from pynlmeode.interface.nonmem.options import written_options
from pynlmeode.interface.nonmem.reading import SoFar, read_problem
from pynlmeode.interface.nonmem.records import Stream, StreamError
from pynlmeode.interface.nonmem.run import Run
from pynlmeode.interface.nonmem.starting_values import source_of_estimates
from pynlmeode.interface.nonmem.steps import read_steps
from pynlmeode.interface.nonmem.table_records import table_files
from pynlmeode.interface.nonmem.writing import ResultTables

SUFFIXES = (".lst", ".ext", ".phi", ".cov", ".cor", ".fit")


@dataclass
class Outcome:
    """What became of a control stream. ``error`` is why it stopped, after it had some results."""

    objective: float | None = None  # of the last step
    converged: bool = True
    warnings: list[str] = field(default_factory=list)
    error: str | None = None


def needs_another_run(path: Path) -> bool:
    """Whether the control stream begins from the estimates of another, by ``$MSFI``."""
    return bool(records.split(records.read_text(path))[0].all("MSFI"))


def output_names(path: Path) -> list[str]:
    """The names of the files that the control stream may write."""
    names = [path.stem + suffix for suffix in SUFFIXES]
    for problem in records.split(records.read_text(path)):
        tables = table_files(problem)
        ext_files = [file_name(step.ext_file) for step in read_steps(problem, []) if step.ext_file]
        taken = {name.lower() for name in (*(path.stem + suffix for suffix in SUFFIXES), path.name, *ext_files)}
        for name in tables:
            if name.lower() in taken - {f"{path.stem}.fit".lower()}:
                raise StreamError(f"A table's file cannot be {name}, which the run needs for itself.", problem.line)
        names += [*tables, *ext_files]
    return list(dict.fromkeys(names))


@contextmanager
def collected_warnings(messages: list[str]) -> Iterator[None]:
    """Gather the warnings in a list."""
    with warnings.catch_warnings(record=True) as caught:
        for category in (ConvergenceWarning, DataWarning):
            warnings.simplefilter("always", category)
        try:
            yield
        finally:
            messages += [text for text in dict.fromkeys(str(one.message) for one in caught) if text not in messages]


def execute(path: Path, out: Path, **options: Any) -> Outcome:
    """Run each problem of the control stream, and write the results in the folder ``out``.

    ``options`` are keywords of ``fit`` and ``sample``. If it fails before it has any result, nothing is written.
    """
    began = time.process_time()
    text = records.read_text(path)
    problems = records.split(text)
    folder = OutputFolder(out, path.stem)
    folder.refuse_overwriting(output_names(path))
    outcome = Outcome()
    so_far = SoFar(results=out)
    with collected_warnings(outcome.warnings):
        first = read_problem(path, problems, 1, None, so_far)
    with folder:
        writer = _Writer(folder, path.stem, outcome, so_far, options)
        writer.list(listing.opening(text))
        estimates: dict[int, Values] = {}  # by the problem that declares the parameters
        with collected_warnings(outcome.warnings):
            for number in range(1, len(problems) + 1):
                try:
                    source = source_of_estimates(problems, number)
                    run = first if number == 1 else read_problem(path, problems, number, estimates.get(source), so_far)
                    estimates[source] = writer.run(run, number)
                except (ModelError, DataError) as error:
                    if number == 1 and not writer.steps_done:
                        raise
                    outcome.error = f"Problem {number} was not completed. {error}"
                    break
        writer.list(f" WARNING: {message}" for message in outcome.warnings if message not in writer.listed)
        writer.list([f" ERROR: {outcome.error}"] if outcome.error else [])
        writer.list(listing.closing(time.process_time() - began))
        if not os.path.lexists(out / path.name) or path.name in folder.own_files():
            folder.append(path.name, [_with_data_path(text, problems[0], first.dataset.path, out)])
        folder.publish()
    return outcome


def _with_data_path(text: str, problem: Stream, data: Path, out: Path) -> str:
    """A copy of the control stream for the output folder, where other programs expect it beside the results."""
    file = written_options(*problem.all("DATA"))[0]
    try:
        name = Path(os.path.relpath(data.resolve(), out.resolve())).as_posix()
    except ValueError:  # they are on different drives
        name = str(data.resolve())
    lines = text.split("\n")
    before, found, after = lines[file.line - 1].partition(";")
    head, _, tail = before.rpartition(file.name)
    lines[file.line - 1] = head + (f'"{name}"' if set(name) & set(" ,;=()'") else name) + tail + found + after
    return "\n".join(lines).rstrip("\n")


class _Writer:
    """Carries out problems, and appends their results to the files."""

    def __init__(
        self, folder: OutputFolder, stem: str, outcome: Outcome, so_far: SoFar, options: dict[str, Any]
    ) -> None:
        self._folder = folder
        self._stem = stem
        self._outcome = outcome
        self._options = options
        self.steps_done = 0
        self.listed: set[str] = set()  # the notes and warnings that the listing has
        self._so_far = so_far

    def list(self, lines: Any) -> None:
        self._folder.append(f"{self._stem}.lst", lines)

    def run(self, run: Run, number: int) -> Values:
        """Carry out one problem, and give the values that it ends with."""
        self.list(listing.problem(run, number))
        self.listed.update(run.notes)
        self._outcome.warnings += [note for note in run.notes if note not in self._outcome.warnings]
        self._so_far.dataset = run.dataset
        for request in run.table_requests:
            if request.file in self._so_far.tables and "FORWARD" not in request.switches:
                raise StreamError(f"This would overwrite {request.file}. Rename it, or add FORWARD.", request.line)
        values = run.declarations.values
        if run.simulation is None:
            return self._estimate(run, number, 0)
        for subproblem, (simulated, draws) in enumerate(run.subproblems(), 1):
            self._so_far.dataset = simulated.dataset
            if run.steps:
                values = self._estimate(simulated, number, subproblem)
            elif run.table_requests:
                self._write_tables(run, run.simulated_items(simulated, draws))
        return values

    def _estimate(self, run: Run, problem: int, subproblem: int) -> Values:
        for estimation in run.estimations(self._options):
            if run.steps:
                self._write_step(estimation, problem, subproblem)
        if run.steps:
            self._outcome.objective = estimation.objective
            self._outcome.converged &= estimation.converged or not any(step.searches for step in run.steps)
            if run.simulation is None or subproblem == run.simulation.subproblems:
                self._save(run, estimation)
        if run.table_requests:
            self._write_tables(run, run.items(estimation), estimation.converged or not estimation.step.searches)
        return estimation.values

    def _save(self, run: Run, estimation: Estimation) -> None:
        name = f"{self._stem}.fit"
        if any(request.file == name for request in run.table_requests):  # the usual name of a table in some groups
            name = f"{self._stem}.pynlmeode.fit"
        (estimation.posterior or estimation.fit).save(self._folder.new(name))

    def _write_step(self, estimation: Estimation, problem: int, subproblem: int) -> None:
        self.steps_done += 1
        tables = ResultTables(estimation, self.steps_done, problem, subproblem)
        ext_file = estimation.step.ext_file
        self._folder.append(file_name(ext_file) if ext_file else f"{self._stem}.ext", tables.ext())
        self._folder.append(f"{self._stem}.phi", tables.phi())
        if tables.has_covariance:
            self._folder.append(f"{self._stem}.cov", tables.cov())
            self._folder.append(f"{self._stem}.cor", tables.cor())
        self.listed.update(estimation.messages)
        self.list(listing.step(estimation, self.steps_done, tables.has_covariance))

    def _write_tables(self, run: Run, items: TableItems, converged: bool = True) -> None:
        for number, request in enumerate(run.table_requests, 1):
            if "CONDITIONAL" in request.switches and not converged:
                self.list([f" The table of line {request.line} is CONDITIONAL on convergence, and was not made."])
                continue
            table = items.table(request)
            name = request.file or f"{self._stem}.lst"
            self._folder.append(name, request.header(number, name not in self._so_far.tables))
            whole = [k for k, column in enumerate(request.columns) if column.item == "ID" and request.whole_ids]
            self._folder.append(name, request.format.rows(table.to_numpy(float), whole))
            self._so_far.tables[name] = self._folder.new(name)
