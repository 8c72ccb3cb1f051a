"""NextStat's side of a race, run by a Python that has it. Its options are its defaults, with a diagonal Omega."""

import csv
import json
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

MAX_REPEATS = 20


def main(job: dict[str, Any]) -> None:
    import nextstat

    with open(job["data"], newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    times = [float(row["TIME"]) for row in rows]
    y = [float(row["DV"]) for row in rows]
    subject = [int(float(row["ID"])) - 1 for row in rows]
    options = {name: job[name] for name in ("model", "doses", "theta_init", "omega_init", "sigma")}
    fit = nextstat.nlme_saem if job["method"] == "saem" else partial(nextstat.nlme_foce, diagonal_omega=True)

    seconds: list[float] = []
    while sum(seconds) < job["repeat_for"] and len(seconds) < MAX_REPEATS:
        began = time.process_time()
        result = fit(times, y, subject, len(job["doses"]), error_model="proportional", **options)
        seconds.append(time.process_time() - began)
    found = {"estimates": [*result["theta"], *result["omega"], result["sigma"]], "converged": result["converged"]}
    print("RESULT", min(seconds), result["ofv"], json.dumps(found), sep="\t")


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text(encoding="utf-8")))
