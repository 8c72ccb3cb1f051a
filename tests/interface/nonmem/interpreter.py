"""A plain interpreter of abbreviated code and of PREDPP, which shares nothing with the translation.

Each block becomes Python by substitution, and runs record by record on one set of variables that is never cleared.
SciPy integrates between events. The objectives are their textbook formulas, with derivatives by differences.
"""

import math
import re
from collections import defaultdict

import numpy as np
import pandas as pd
from scipy.integrate import solve_ivp
from scipy.stats import norm

FUNCTIONS = {
    **{name: getattr(math, name.lower()) for name in "EXP LOG LOG10 SQRT SIN COS TAN ASIN ACOS ATAN TANH".split()},  # noqa: SIM905
    **{"ABS": abs, "INT": math.trunc, "MOD": math.fmod, "MIN": min, "MAX": max, "GAMLN": math.lgamma, "PHI": norm.cdf},
}
OPERATORS = {"EQ": "==", "NE": "!=", "LT": "<", "LE": "<=", "GT": ">", "GE": ">="}
OPERATORS |= {"AND": " and ", "OR": " or ", "NOT": " not "}
STEP = 1e-4


class Array(defaultdict):
    """``X(1)`` reads an element, and ``X[1] = ...`` assigns it."""

    def __init__(self, values=()):
        super().__init__(float, enumerate(values, 1))

    def __call__(self, *place):
        return self[place[0] if len(place) == 1 else place]


class Names(dict):
    def __missing__(self, name):
        return 0.0


def as_python(code):
    lines, depth = [], 0

    def assignment(text):
        return re.sub(r"^(\w+)\(([^=]*)\)=", r"\1[\2]=", text)

    for line in code.upper().splitlines():
        line = line.partition(";")[0].replace(" ", "").replace("/=", "!=")
        line = re.sub(r"\.([A-Z]+)\.", lambda found: OPERATORS[found[1]], line)
        depth -= line.startswith(("ELSE", "END"))
        indent = " " * depth
        if found := re.fullmatch(r"(IF|ELSEIF)(.*)THEN|(DOWHILE)(\(.*)|ELSE", line):
            word = {"IF": "if", "ELSEIF": "elif", "DOWHILE": "while", None: "else"}[found[1] or found[3]]
            lines.append(f"{indent}{word} {found[2] or found[4] or ''}:")
            depth += 1
        elif line.startswith("IF("):
            end = next(k for k in range(3, len(line)) if line[:k].count("(") == line[:k].count(")"))
            lines.append(f"{indent}if {line[2:end]}: {assignment(line[end:])}")
        elif not line.startswith("END"):
            lines.append(indent + assignment(line))
    return compile("\n".join(lines), "abbreviated code", "exec")


class Interpreter:
    """``zeroed`` has the random variables that only some branches assign. ``central`` is the default compartment."""

    def __init__(self, stream, data, theta, omega, sigma, zeroed=(), central=1, flag=0):
        blocks = dict(re.findall(r"^\$(PRED|PK|DES|ERROR)\b([^$]*)", stream, re.MULTILINE))
        self.code = {name: as_python(code) for name, code in blocks.items()}
        self.n_states = len(re.findall(r"DADT\(\d+\) *=", blocks.get("DES", "")))
        self.arrays = set(re.findall(r"(\w+)\([^=\n]*\) *=", "\n".join(blocks.values()))) - {"IF", "WHILE"}
        self.data, self.theta, self.omega, self.sigma = data, theta, omega, sigma
        self.zeroed, self.central, self.flag = zeroed, central, flag
        self.individuals = np.cumsum(np.diff(data.ID, prepend=np.nan) != 0) - 1

    def run(self, eta, eps=None):
        """Every variable on every record. ``eta`` is by individual, and ``eps`` serves all records."""
        v = self.names = Names(FUNCTIONS | {name: Array() for name in self.arrays})
        v |= {"THETA": Array(self.theta), "ICALL": 2, "F_FLAG": self.flag}
        v["EPS"] = v["ERR"] = Array(np.zeros(len(self.sigma)) if eps is None else eps)
        for name, matrix in (("OMEGA", self.omega), ("SIGMA", self.sigma)):
            v[name] = Array(np.diag(matrix))
            v[name].update({(i + 1, j + 1): value for (i, j), value in np.ndenumerate(matrix)})
        rows = []
        for k, record in enumerate(self.data.to_dict("records")):
            individual = self.individuals[k]
            is_first = k == 0 or individual != self.individuals[k - 1]
            v |= record | dict.fromkeys(self.zeroed, 0.0)
            v |= {"NEWIND": min(k, 1) if is_first else 2, "ETA": Array(eta[individual]), "NIREC": individual + 1}
            v |= {"NDREC": 1 if is_first else v["NDREC"] + 1, "LIREC": np.sum(self.individuals == individual)}
            if "PRED" in self.code:
                self.call("PRED")
            else:
                self.event(Names(record), is_first)
            rows.append({name: value for name, value in v.items() if isinstance(value, float | int)})
        return pd.DataFrame(rows).fillna(0.0)

    def call(self, block):
        exec(self.code[block], {"__builtins__": {}}, self.names)

    def event(self, record, is_first):
        v = self.names
        starts = is_first or record["EVID"] >= 3
        if is_first:
            self.amounts = np.zeros(self.n_states)
        if starts:
            self.time, self.due, self.infusions = record["TIME"], [], []
        v |= {"A": Array(self.amounts), "A_0FLG": int(starts), "MPAST": self.is_past}
        self.call("PK")
        if starts:
            self.amounts = np.array([v["A_0"](k + 1) if "A_0" in v else 0.0 for k in range(self.n_states)])
        self.advance(record["TIME"])
        if record["AMT"]:
            cmt = int(record["CMT"]) or 1
            for k in range(int(record["ADDL"]) + 1):
                when = record["TIME"] + k * record["II"] + v[f"ALAG{cmt}"]
                self.due.append((when, cmt, record["AMT"], record["RATE"]))
            self.advance(record["TIME"])
        cmt = (int(record["CMT"]) if record["EVID"] == 0 else 0) or self.central
        v |= {"A": Array(self.amounts), "F": self.amounts[cmt - 1] / v.get(f"S{cmt}", 1.0)}
        self.call("ERROR")

    def is_past(self, k):
        return float(self.time >= self.names["MTIME"](k))

    def advance(self, end):
        v = self.names
        while True:
            for _, cmt, amount, rate in [dose for dose in self.due if dose[0] <= self.time]:
                amount *= v.get(f"F{cmt}", 1.0)
                rate = amount / v[f"D{cmt}"] if rate == -2 else v[f"R{cmt}"] if rate == -1 else rate
                if rate:
                    self.infusions.append((self.time + amount / rate, cmt, rate))
                else:
                    self.amounts[cmt - 1] += amount
            self.due = [dose for dose in self.due if dose[0] > self.time]
            self.infusions = [infusion for infusion in self.infusions if infusion[0] > self.time]
            if self.time >= end:
                return
            model_times = list(v["MTIME"].values()) if "MTIME" in v else []
            if model_times:
                self.call("PK")
            stops = [end, *(each[0] for each in self.due + self.infusions), *model_times]
            stop = min(time for time in stops if time > self.time)
            solution = solve_ivp(self.slopes, (self.time, stop), self.amounts, "DOP853", rtol=1e-11, atol=1e-12)
            self.time, self.amounts = stop, solution.y[:, -1]

    def slopes(self, time, amounts):
        self.names |= {"T": time, "A": Array(amounts)}
        self.call("DES")
        slopes = [self.names["DADT"](k + 1) for k in range(self.n_states)]
        for _, cmt, rate in self.infusions:
            slopes[cmt - 1] += rate
        return slopes

    # Objectives

    def moments(self, eta):
        """For each individual: its observations' DV, Y and F_FLAG, and their residual covariance."""
        at = self.run(eta)
        h = np.transpose([(self.run(eta, 1e-7 * unit).Y - at.Y) / 1e-7 for unit in np.eye(len(self.sigma))])
        groups = np.asarray(self.data.get("L2", np.arange(len(at))))
        for individual in range(len(eta)):
            own = np.flatnonzero((self.individuals == individual) & (self.data.get("MDV", 0) == 0))
            covariance = h[own] @ self.sigma @ h[own].T if len(self.sigma) else np.zeros((len(own), len(own)))
            yield (
                at.DV.values[own],
                at.Y.values[own],
                at.F_FLAG.values[own],
                covariance * (groups[own] == groups[own, None]),
            )

    def first_order(self, modes, interaction=True):
        """FOCE's objective at these modes (Wang 2007), and the largest Newton step from them in conditional SDs."""
        steps = 1e-3 * np.eye(len(self.omega))
        ahead = [list(self.moments(modes + step)) for step in steps]
        behind = [list(self.moments(modes - step)) for step in steps]
        typical = None if interaction else list(self.moments(0 * modes))
        objective, largest = 0.0, 0.0
        for i, (dv, y, _, covariance) in enumerate(self.moments(modes)):
            g = np.transpose([(a[i][1] - b[i][1]) / 2e-3 for a, b in zip(ahead, behind, strict=True)])
            changes = [interaction * (a[i][3] - b[i][3]) / 2e-3 for a, b in zip(ahead, behind, strict=True)]
            covariance = covariance if interaction else typical[i][3]
            weights, prior = np.linalg.inv(covariance), np.linalg.inv(self.omega)
            r = weights @ (dv - y)
            traces = np.array([[np.trace(weights @ a @ weights @ b) for a in changes] for b in changes])
            precision = prior + g.T @ weights @ g + traces / 2
            gradient = prior @ modes[i] - g.T @ r + [(np.trace(weights @ c) - r @ c @ r) / 2 for c in changes]
            largest = max(largest, math.sqrt(gradient @ np.linalg.solve(precision, gradient)))
            objective += (dv - y) @ r + modes[i] @ prior @ modes[i]
            objective += sum(np.linalg.slogdet(matrix)[1] for matrix in (covariance, self.omega, precision))
        return objective, largest

    def joint(self, eta, interaction=True):
        """-2 log p(data, eta) for each individual, without constants."""
        totals = np.sum(eta @ np.linalg.inv(self.omega) * eta, axis=1)
        variances = [each[3] for each in self.moments(eta * interaction)]
        for i, (dv, y, flag, _) in enumerate(self.moments(eta)):
            r, covariance = (dv - y)[flag == 0], variances[i][np.ix_(flag == 0, flag == 0)]
            totals[i] += r @ np.linalg.solve(covariance, r) + np.linalg.slogdet(covariance)[1]
            totals[i] += -2 * np.log(y[flag == 1]).sum() + y[flag == 2].sum()
        return totals

    def laplace(self, modes, interaction=True):
        """Each individual's objective by Laplace's approximation at these modes, and the largest Newton step."""
        steps = 2e-3 * np.eye(len(self.omega))
        known = {}

        def at(shift):
            if (key := tuple(shift)) not in known:
                known[key] = self.joint(modes + shift, interaction)
            return known[key]

        gradient = np.transpose([(at(2 * a) - at(-2 * a)) / 16e-3 for a in steps])
        half = [[(at(a + b) - at(a - b) - at(b - a) + at(-a - b)) / 32e-6 for a in steps] for b in steps]
        precision = np.transpose(half)
        largest = np.sqrt(np.sum(gradient * np.linalg.solve(precision, gradient[..., None])[..., 0], axis=1)).max()
        return at(0 * steps[0]) + np.linalg.slogdet(self.omega)[1] + np.linalg.slogdet(precision)[1], largest
