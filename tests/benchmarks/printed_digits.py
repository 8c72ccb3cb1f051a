"""How nearly PRED, IPRED and CWRES match NONMEM's tables at its estimates, and how much is due to their rounding.

``python -m tests.benchmarks.printed_digits`` takes the public runs that have an .ext file, a table with one of those
columns, and a deterministic last step. NONMEM makes its tables from estimates with more digits than it prints.
So each estimate is moved by half of its last digit in turn, and the changes in a value add up to its *allowance*.
"""

import warnings
from dataclasses import replace

import numpy as np
import pandas as pd

import pynlmeode as pn
from pynlmeode.errors import DataError, ModelError
from pynlmeode.interface.nonmem.outputs import element_names, flattened, read_results, read_tables, values_of
from pynlmeode.interface.nonmem.parameter_table import estimated
from pynlmeode.interface.nonmem.steps import Kind
from tests.reference.nonmem import CORPUS, index

COLUMNS = {"PRED": "PRED", "IPRED": "IPRED", "IPRE": "IPRED", "CWRES": "CWRES"}
DETERMINISTIC = (Kind.FIRST_ORDER, Kind.CONDITIONAL, Kind.LAPLACIAN)


def printed_columns(run):
    """By name: the request for that column alone, and NONMEM's values."""
    found = {}
    for request in run.table_requests:
        if request.file and run.path.with_name(request.file).is_file():
            theirs = read_tables(run.path.with_name(request.file))[0].frame
            for k, column in enumerate(request.columns):
                if column.item in COLUMNS:
                    values = pd.to_numeric(theirs.iloc[:, k], errors="coerce").to_numpy(float)
                    found.setdefault(COLUMNS[column.item], (request.with_columns([k]), values))
    return found


def our_columns(run, values, printed):
    moved = replace(run, declarations=run.declarations.at(values), steps=run.steps[-1:])
    (estimation,) = moved.estimations({"max_iter": 0, "threads": 1, "progress": False})
    items = moved.items(estimation)
    return {name: items.table(request).to_numpy(float)[: len(theirs), 0] for name, (request, theirs) in printed.items()}


def compare(run, printed, digits):
    """A row for each column. The shares are of the values that NONMEM gives as numbers other than 0."""
    values = pd.Series(flattened(run.declarations.values), element_names(run.declarations.values))
    ours = our_columns(run, values_of(values), printed)
    allowances = dict.fromkeys(printed, 0.0)
    is_rounded = estimated(run.declarations) & (values != 0) & any(step.searches for step in run.steps)
    for name in values.index[is_rounded]:
        moved = values.copy()
        moved[name] += 0.5 * 10 ** (np.floor(np.log10(abs(values[name]))) + 1 - digits)
        for column, changed in our_columns(run, values_of(moved), printed).items():
            allowances[column] += np.abs(changed - ours[column])
    for column, (request, theirs) in printed.items():
        counts = np.abs(theirs) > 0
        if counts.any():
            beyond = request.format.beyond_rounding(ours[column], theirs)
            left = np.maximum(beyond - allowances[column], 0)[counts]
            yield {
                "run": run.path.parent.name,
                "column": column,
                "values": counts.sum(),
                "same digits": np.mean(beyond[counts] == 0),
                "within allowance": np.mean(left == 0),
                "largest rest": np.max(left / (np.abs(theirs[counts]) + np.median(np.abs(theirs[counts])))),
            }


def main():
    warnings.simplefilter("ignore")
    rows = []
    for folder in (CORPUS / entry["name"] for entry in index() if entry["methods"]):
        if not (folder / "run.ext").is_file():
            continue
        try:
            run = pn.nonmem.read(folder / "run.mod")
            if run.last_step.kind not in DETERMINISTIC or not (printed := printed_columns(run)):
                continue
            if any(step.searches for step in run.steps):
                run = pn.nonmem.read(folder / "run.mod", estimates=folder / "run.ext")
        except (ModelError, DataError):
            continue
        rows += compare(run, printed, read_results(folder / "run.ext").digits)
    table = pd.DataFrame(rows)
    print(table.to_string(index=False, float_format="{:.3g}".format), end="\n\n")
    for column, own in [*table.groupby("column"), ("all three", table)]:
        least = own.groupby("run")[["same digits", "within allowance"]].min()
        same, allowed = (least == 1).sum()
        shares = np.average(own[least.columns], axis=0, weights=own["values"])
        print(
            f"{column}: of {len(least)} runs, {same} have every digit, and {allowed} are within the allowance.", end=" "
        )
        print(f"Of {own['values'].sum():,} values, {shares[0]:.1%} and {shares[1]:.1%}.")


if __name__ == "__main__":
    main()
