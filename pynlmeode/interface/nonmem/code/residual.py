"""From Y, EPS and F_FLAG to the response's distribution.

NONMEM estimates with Y expanded to first order in the EPSs. So Y is normal, with the mean Y(EPS = 0) and the variance
h' SIGMA h, where h is its gradient in the EPSs. Where F_FLAG is 1, Y is a likelihood; and where it is 2, -2 log of one.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from pynlmeode.backend.jets import jacobian
from pynlmeode.interface.nonmem.code.error_models import error_model
from pynlmeode.interface.nonmem.code.leaves import element, elements
from pynlmeode.interface.nonmem.code.level_two import LevelTwoGroups
from pynlmeode.interface.nonmem.code.program import Program
from pynlmeode.interface.nonmem.code.reserved import DEVIANCE, LIKELIHOOD, PREDICTION
from pynlmeode.interface.nonmem.code.usage import Usage
from pynlmeode.interface.nonmem.code.values import Covariances, ModelValues
from pynlmeode.interface.nonmem.declarations import Matrix
from pynlmeode.interface.nonmem.records import StreamError
from pynlmeode.model.distributions import LogLikelihood, Normal
from pynlmeode.model.distributions.conditional import MOST_EARLIER, ConditionalNormal
from pynlmeode.model.language.equations import Formula
from pynlmeode.model.language.expression import ZERO, Expr, apply, constant, leaves, substitute, symbol, walk
from pynlmeode.model.language.functions import ifelse, log

FLAGS = {"LIKELIHOOD": LIKELIHOOD, "-2LL": DEVIANCE}  # by the option of $ESTIMATION

# The variables that the formulas use.
MEAN, SD, LOG_LIKELIHOOD = "Y", "Y.sd", "Y.loglik"


def expansion(y: Expr, epsilons: Sequence[Expr]) -> tuple[Expr, list[Expr]]:
    """Y, and its derivative in each of these EPSs, with every EPS at 0."""
    (slopes,) = jacobian([y], epsilons)
    mean, *slopes = substitute([y, *slopes], dict.fromkeys(elements([y], "EPS"), ZERO))
    return mean, slopes


def on_records(y: Expr, usage: Usage, records: NDArray) -> Expr:
    """Y without the outer branches that none of these records takes, such as those of another F_FLAG."""
    while y.op == "select":
        test = usage.values(y.args[0])[records]
        if not (np.all(test == 0) or np.all(np.abs(test) > 0)):
            break
        y = y.args[1] if test[0] else y.args[2]
    return y


def observation_flags(program: Program, observed: NDArray) -> NDArray:
    """F_FLAG on each record. Those that are not ``observed`` take the least that any observation has."""
    flag = program.variables["F_FLAG"]
    flags = Usage(program, [(flag, observed)]).values(flag)
    if not np.isin(flags[observed], (PREDICTION, LIKELIHOOD, DEVIANCE)).all():
        raise StreamError("F_FLAG must be 0, 1 or 2, and the data alone must decide which.", program.lines["F_FLAG"])
    return np.where(observed, flags, flags[observed].min(initial=DEVIANCE if observed.any() else PREDICTION))


class Residual:
    """The distribution of the observations. Making it gives the program the variables in ``results``.

    error: the model's argument of that name; None if the formula states its distribution.
    sigmas: the model's names for the SDs and correlations of the EPSs.
    thetas: those that are the error model's SDs, but for their signs, with the names of those.
    """

    def __init__(
        self, program: Program, usage: Usage, flags: NDArray, observed: NDArray, sigma: Matrix, values: ModelValues
    ) -> None:
        self._program = program
        self._thetas = program.declarations.thetas
        self._usage = usage
        self._sigma = sigma
        self._values = values
        self.error: str | None = None
        self.sigmas: Covariances = {}
        self.thetas: dict[int, str] = {}
        self.results: dict[str, NDArray] = {}  # each with the records that need it
        self._slopes: dict[int, Expr] = {}  # of Y, in each EPS
        self._conditional: list[str] = []  # the arguments of ConditionalNormal after the mean, if that is used

        y = program.variables["Y"]
        line = program.lines["Y"]
        is_normal = observed & (flags == PREDICTION) if observed.any() else flags == PREDICTION
        if np.any(observed & ~is_normal):
            self._add(LOG_LIKELIHOOD, self._log_likelihood(y, flags, observed), observed & ~is_normal)
        if is_normal.any():
            y = self._on_records(y, is_normal)
            epsilons = [leaf for leaf in elements([y], "EPS") if np.any(usage.records(leaf) & is_normal)]
            mean, slopes = expansion(y, epsilons)
            self._slopes = {leaf.value.place[0]: h for leaf, h in zip(epsilons, slopes, strict=True) if h is not ZERO}
            self._add(MEAN, mean, is_normal)
            self._add_variance(mean, is_normal, line)

    def depends_on_eta(self, epsilons: Sequence[int] | None = None) -> bool:
        """Whether the variance that these EPSs give, or else any, may change with the ETAs."""
        program = self._program
        slopes = program.with_sources(self._slopes[k] for k in epsilons or self._slopes)
        if not {symbol(state) for state in program.states}.isdisjoint(leaves(slopes)):
            slopes = program.with_sources([*slopes, *program.equations.values()])
        return bool(elements(slopes, "ETA"))

    def _add(self, name: str, value: Expr, records: NDArray) -> None:
        """Where the code reaches an EXIT, the result is not a number, and so a search turns back."""
        self._program.variables[name] = ifelse(self._program.variables["EXIT"], math.nan, value)
        self.results[name] = records

    def _on_records(self, y: Expr, records: NDArray) -> Expr:
        return y if self._program.variables["F_FLAG"].op == "const" else on_records(y, self._usage, records)

    def _log_likelihood(self, y: Expr, flags: NDArray, observed: NDArray) -> Expr:
        (y,) = substitute([y], dict.fromkeys(elements([y], "EPS"), ZERO))
        forms = []
        for flag, form in ((LIKELIHOOD, log), (DEVIANCE, lambda deviance: -0.5 * deviance)):
            if np.any(records := observed & (flags == flag)):
                forms.append(form(self._on_records(y, records)))
        return ifelse(apply("eq", self._program.variables["F_FLAG"], LIKELIHOOD), forms[0], forms[-1])

    # The variance

    def _add_variance(self, mean: Expr, records: NDArray, line: int) -> None:
        groups = LevelTwoGroups(self._program, self._usage, self._sigma, self._slopes, records, self.covariance)
        linked = groups.linked
        if not linked and self._use_error_model(mean):
            return
        own = {k: h for k, h in self._slopes.items() if k not in linked}
        variance = self._variance(own)
        if linked and self.depends_on_eta(groups.epsilons):
            if groups.most_earlier <= MOST_EARLIER:
                for name, argument in groups.with_earlier_records(mean, variance).items():
                    self._add(name, argument, records)
                    self._conditional.append(name)
                return
            self._program.notes.append(
                f"Line {line}: the residual variance depends on an ETA, and more than {MOST_EARLIER + 1} records of an "
                "L2 group share their EPSs. They are taken one by one, each given those before it. The model is the "
                "same, but the objectives of FO and FOCE, which approximate it, differ from NONMEM's."
            )
        if linked:
            mean, variance = groups.given_earlier_records(mean, variance)
            self._add(MEAN, mean, records)
        sd = apply("sqrt", variance)
        if len(self._slopes) == 1 and not linked:
            ((k, h),) = own.items()
            sd = (h if self._is_positive(h) else apply("sqrt", h**2)) * self._sd(k)
        self._program.variables[SD] = sd
        self.results[SD] = records

    def _is_positive(self, expr: Expr) -> bool:
        """Whether the expression is plainly never below zero."""
        found: set[Expr] = set()
        for node in walk([expr]):
            operands = node.args[1:] if node.op == "select" else node.args[:1] if node.op == "pow" else node.args
            if node.op == "const":
                is_positive = node.value >= 0
            elif getattr(node.value, "array", None) == "THETA":
                theta = self._thetas[node.value.place[0]]
                is_positive = (theta.value if theta.fixed else theta.low) >= 0
            else:
                keeps_sign = node.op in ("add", "mul", "div", "pow", "select") and found.issuperset(operands)
                is_positive = keeps_sign or node.op in ("sqrt", "exp")
            if is_positive:
                found.add(node)
        return expr in found

    def _use_error_model(self, mean: Expr) -> bool:
        """Take the additive, the proportional or the combined error model, if the code is one of those."""
        program = self._program
        needed = program.with_sources(
            [*(program.variables[name] for name in self.results), *program.equations.values()]
        )
        are_correlated = np.count_nonzero(self._sigma.values[np.ix_(*[list(self._slopes)] * 2)]) > len(self._slopes)
        is_tied = any(block.same for block in self._sigma.blocks)
        if len(self.results) > 1 or elements(needed, "SIGMA") or are_correlated or is_tied:
            return False
        zeros = {element("THETA", k): ZERO for k, theta in enumerate(self._thetas) if theta.fixed and not theta.value}
        plain_mean, *slopes = substitute([mean, *self._slopes.values()], zeros)
        found = error_model(plain_mean, dict(zip(self._slopes, slopes, strict=True)), self._sigma)
        if found is None:
            return False
        # A THETA that becomes the error model's SD can be in nothing else, and can have no prior.
        scales = {element("THETA", part.theta) for part in found[1].values() if part.theta is not None}
        if scales and (program.has_prior or not scales.isdisjoint(leaves([*needed, *program.shares]))):
            return False

        self.error, parts = found
        for name, (_, k, place) in parts.items():
            if place is None:
                self.sigmas[k, k] = name
                self._values.add(name, math.sqrt(self._sigma.values[k, k]), held=not self._sigma.estimated[k, k])
            else:
                theta = self._thetas[place]
                self.thetas[place] = name
                low, high = (theta.low, theta.high) if theta.value >= 0 else (-theta.high, -theta.low)
                self._values.add(name, abs(theta.value), theta.fixed, (low if low > 0 else -math.inf, high))
        return True

    def _variance(self, slopes: dict[int, Expr]) -> Expr:
        """h' SIGMA h."""
        terms = [(h * self._sd(k)) ** 2 for k, h in slopes.items()]
        terms += [2 * slopes[i] * slopes[j] * self.covariance(i, j) for i in slopes for j in slopes if i > j]
        return sum(terms, ZERO)

    def _original(self, k: int) -> int:
        """The EPS that has the variance of this one, through SAME."""
        block = next(block for block in reversed(self._sigma.blocks) if block.first <= k)
        return self._original(k - block.size) if block.same else k

    def _sd(self, k: int) -> Expr:
        """The SD of an EPS, as a parameter. One that is fixed at 1 needs none."""
        original = self._original(k)
        sd = math.sqrt(self._sigma.values[k, k])
        is_held = not self._sigma.estimated[original, original]
        if is_held and sd in (0, 1):
            return constant(sd)
        if (original, original) not in self.sigmas:
            label = self._sigma.labels[original] or f"EPS{original + 1}"
            self.sigmas[original, original] = self._values.add_parameter([f"sd.{label}"], sd, is_held, "log")
        self.sigmas[k, k] = self.sigmas[original, original]
        return symbol(self.sigmas[k, k])

    def covariance(self, i: int, j: int) -> Expr:
        """SIGMA(i, j), in terms of the model's parameters."""
        values = self._sigma.values
        if i == j or not values[i, j]:
            return self._sd(i) ** 2 if i == j else ZERO
        pair = max(i, j), min(i, j)
        original = self._original(pair[0]), self._original(pair[1])
        if original not in self.sigmas:
            name = f"cor.EPS{original[1] + 1}.EPS{original[0] + 1}"
            correlation = values[i, j] / math.sqrt(values[i, i] * values[j, j])
            is_held = not self._sigma.estimated[original]
            self.sigmas[original] = self._values.add_parameter([name], correlation, is_held, bounds=(-1, 1))
        self.sigmas[pair] = self.sigmas[original]
        return symbol(self.sigmas[pair]) * self._sd(i) * self._sd(j)

    # The formulas

    def formulas(self, response: Expr, named: dict[str, Expr]) -> dict[int, Formula]:
        """By whether Y is a likelihood, as 1 or 0. ``named`` has each of the ``results`` in the model's names."""
        formulas = {}
        if self._conditional:
            arguments = [named[name] for name in (MEAN, *self._conditional)]
            formulas[0] = Formula.stating(response, ConditionalNormal(), *arguments)
        elif MEAN in named:
            formulas[0] = (
                Formula.stating(response, Normal(), named[MEAN], named[SD])
                if SD in named
                else Formula(response, named[MEAN])
            )
        if LOG_LIKELIHOOD in named:
            formulas[1] = Formula.stating(response, LogLikelihood(), named[LOG_LIKELIHOOD])
        return formulas
