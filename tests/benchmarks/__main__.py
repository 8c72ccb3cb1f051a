"""Print the timings that need no peer, as Markdown. Name groups to run only those."""

import sys

from tests.benchmarks import calls, claims

GROUPS = {"calls": calls.by_size, "shapes": calls.by_shape, **claims.GROUPS}

for name in sys.argv[1:] or GROUPS:
    rows = list(GROUPS[name]())
    print(f"\n{name}\n")
    for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]]:
        print(
            "| "
            + " | ".join(
                f"{cell:,.3g}"
                if isinstance(cell, float) and cell < 100
                else f"{cell:,.0f}"
                if isinstance(cell, float)
                else cell
                for cell in row
            )
            + " |",
            flush=True,
        )
