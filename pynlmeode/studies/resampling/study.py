"""``Study``: the fits of a bootstrap, and what they say about bias, precision, coverage and power."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from html import escape
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pynlmeode.errors import ModelError
from pynlmeode.estimators.methods import method_named
from pynlmeode.model.model import Model
from pynlmeode.problem.classes import without_classes
from pynlmeode.problem.problem import Problem
from pynlmeode.results.comparison import Unfitted, likelihood_ratio, refuse_incomparable, refuse_other_first_stage
from pynlmeode.results.estimate import Settings
from pynlmeode.results.inference import fraction, p_value, quantile
from pynlmeode.results.methods import default_method
from pynlmeode.studies.arguments import whole_number
from pynlmeode.studies.resampling.arms import COLUMNS, Arm, Record

Key = str | tuple[str, str] | None  # names an arm
LOCAL_OPTIMUM = 0.1  # a larger model whose objective is worse by this much has missed its optimum
CAUSES_SHOWN = 10  # in a study's text


def _t_test(mean: pd.Series, error: pd.Series, n: int) -> NDArray:
    """The two-sided p that the true mean is zero, from the ``mean`` of ``n`` values and its standard ``error``."""
    return p_value(((mean / error) ** 2).to_numpy(), 1, n - 1)


class Study:
    """What ``pn.bootstrap`` found. An arm is one model with one method.

    Summaries use the fits that converged, and count the others. An arm is named by its method or its model, or
    by the pair ``(model, method)`` if there are several of both.

    Attributes
    ----------
    replicates
        A row for each replicate and arm: ``replicate model method converged llf cause``, then the estimates.
    standard_errors
        Those estimates' standard errors, row for row.
    runs
        Each fit's ``evaluations``, ``iterations``, ``seconds`` and ``messages``, row for row.
    truth
        The values simulated from or, in a case bootstrap, the original estimates.
    """

    def __init__(
        self,
        kind: str,
        seed: int,
        truth: pd.Series,
        arms: Sequence[Arm],
        results: Sequence[Sequence[Record]],
        draw: Callable[[int], pd.DataFrame],
        example: pd.DataFrame,
        seconds: float,
    ) -> None:
        """``results`` has a list for each replicate, with a record for each arm. ``example`` is like any replicate."""
        self.kind = kind
        self.seed = seed
        self.n = len(results)
        self.truth = truth.rename("true")
        self.seconds = seconds
        self._arms = list(arms)
        self._draw = draw
        self._example = example

        # Every table has the first replicate's arms, then the second's, and so on.
        records = pd.DataFrame([record for replicate in results for record in replicate])
        keys = pd.DataFrame(
            [(number, arm.model_name, arm.method_name) for number in range(1, self.n + 1) for arm in arms],
            columns=["replicate", "model", "method"],
        )
        names = pd.Index(dict.fromkeys(name for arm in arms for name in arm.names))
        values = np.full((len(keys), len(names), len(COLUMNS)), np.nan)
        for k, arm in enumerate(arms):
            values[k :: len(arms), names.get_indexer(arm.names)] = [replicate[k]["values"] for replicate in results]
        self._values = {name: pd.DataFrame(values[:, :, k], columns=names) for k, name in enumerate(COLUMNS)}
        self._converged = (records["cause"] == "").to_numpy()
        outcomes = keys.assign(converged=self._converged, llf=records["llf"], cause=records["cause"])
        self.replicates = outcomes.join(self._values["estimate"])
        self.standard_errors = keys.join(self._values["se"])
        self.runs = keys.join(records[["evaluations", "iterations", "seconds", "messages"]])
        # What tells the arms apart: the model, the method or both. A lone arm goes by its method.
        self._named_by = [name for name in ("model", "method") if keys[name].nunique() > 1] or ["method"]

    # Arms

    def _label(self, arm: Arm) -> Any:
        names = tuple(getattr(arm, f"{level}_name") for level in self._named_by)
        return names if len(names) > 1 else names[0]

    @property
    def arms(self) -> list[Any]:
        """The name of each arm."""
        return [self._label(arm) for arm in self._arms]

    @property
    def models(self) -> list[Model]:
        """The model of each arm."""
        return [arm.model for arm in self._arms]

    def _arm(self, key: Key) -> int:
        """The position of the arm that a user names."""

        def answers_to(arm: Arm) -> list[Key]:
            keys = [None, self._label(arm), (arm.model_name, arm.method_name)]
            return [*keys, arm.model_name] if len(self._arms) == 1 else keys

        wanted = [k for k, arm in enumerate(self._arms) if key in answers_to(arm)]
        if len(wanted) != 1:
            raise ModelError(f"Name one of the study's arms, {self.arms}; not {key!r}.")
        return wanted[0]

    def _table(self, k: int, column: str = "estimate") -> pd.DataFrame:
        """One of ``COLUMNS`` for the converged fits of arm ``k``, by replicate and free parameter."""
        rows = np.arange(k, len(self._converged), len(self._arms))
        rows = rows[self._converged[rows]]
        table = self._values[column].loc[rows, self._arms[k].free]
        numbers = pd.Index(rows // len(self._arms) + 1, name="replicate")
        return table.set_axis(numbers).rename_axis(columns="parameter")

    def draws(self, arm: Key = None) -> pd.DataFrame:
        """One arm's converged estimates by replicate, as ``pn.simulate`` takes them for ``uncertainty``.

        Parameters
        ----------
        arm
            Its method or its model. A study of one arm needs no name.

        Returns
        -------
        DataFrame
            A column for each parameter that is not held, on its natural scale.

        Examples
        --------
        >>> list(study.draws("focei").columns[:3])
        ['ka', 'CL', 'V']
        """
        return self._table(self._arm(arm))

    def data(self, replicate: int) -> pd.DataFrame:
        """The data set of one replicate, counted from 1; to look into a failure, say.

        Parameters
        ----------
        replicate
            Its number.

        Returns
        -------
        DataFrame
            As it was fitted.

        Examples
        --------
        >>> len(study.data(3)) == len(data)
        True
        """
        if whole_number(replicate, "replicate") > self.n:
            raise ModelError(f"The study has {self.n} replicates, so none is number {replicate}.")
        return self._draw(replicate)

    # Tables

    @property
    def failures(self) -> pd.DataFrame:
        """The fits that raised an error or did not converge, each with its ``cause``."""
        return self.replicates.loc[~self._converged, ["replicate", "model", "method", "cause"]]

    def effort(self) -> pd.DataFrame:
        """For each arm: how many fits ``converged`` and ``failed``; and a fit's mean counts and ``seconds``.

        Returns
        -------
        DataFrame
            A row for each arm.

        Examples
        --------
        >>> list(study.effort().index)
        ['focei', 'fo']
        """
        table = self.runs.assign(converged=self._converged, failed=~self._converged)
        how = {"converged": "sum", "failed": "sum", "evaluations": "mean", "iterations": "mean", "seconds": "mean"}
        return table.groupby(self._named_by, sort=False).agg(how)

    def summary(self, level: float = 0.95) -> pd.DataFrame:
        """A row for each parameter, under its model and method where there are several.

        - true, mean, bias: ``bias`` is their difference; ``rbias`` is in percent; ``p_bias`` is from its t test.
        - sd, rsd: the estimates' spread, and that in percent of the mean. rse: the mean asymptotic RSE, in percent.
        - coverage: the share of the fits' own 95% intervals that hold the truth, among the ``intervals`` fits with one.
        - lower, median, upper: percentiles of the estimates, with ``level`` between the outer two.
        - n, failed: the fits used, and those left out.

        Parameters
        ----------
        level
            The share of the estimates between ``lower`` and ``upper``.

        Returns
        -------
        DataFrame
            With the columns above.

        Examples
        --------
        >>> print(study.summary().loc[("focei", "CL"), "true"].round(2))
        2.75
        """
        tables = [self._summary(k, fraction(level, "level")) for k in range(len(self._arms))]
        return pd.concat(tables, keys=self.arms, names=self._named_by) if len(tables) > 1 else tables[0]

    def _summary(self, k: int, level: float) -> pd.DataFrame:
        estimates, errors, lower, upper = (self._table(k, column) for column in COLUMNS)
        n = len(estimates)
        true = self.truth.reindex(estimates.columns)
        mean = estimates.mean()
        sd = estimates.std()
        intervals = (lower.notna() & upper.notna()).sum()
        covering = (lower.le(true) & upper.ge(true)).sum()
        columns = {
            "true": true,
            "mean": mean,
            "bias": mean - true,
            "rbias": 100 * (mean - true) / true.abs().where(true != 0),
            "p_bias": _t_test(mean - true, estimates.sem(), n),
            "sd": sd,
            "rsd": 100 * sd / mean.abs(),
            "rse": 100 * (errors / estimates.abs()).mean(),
            "coverage": (covering / intervals).where(true.notna()),
            "lower": estimates.quantile(0.5 - level / 2),
            "median": estimates.median(),
            "upper": estimates.quantile(0.5 + level / 2),
        }
        return pd.DataFrame(columns).assign(n=n, failed=self.n - n, intervals=intervals)

    def _paired(self, first: Key, second: Key) -> tuple[pd.DataFrame, pd.DataFrame]:
        return self.draws(first).align(self.draws(second), join="inner")

    def ratios(self, first: Key, second: Key) -> pd.DataFrame:
        """The first arm's estimates over the second's, on each replicate where both converged.

        Parameters
        ----------
        first, second
            Two arms, each named by its method or its model.

        Returns
        -------
        DataFrame
            A row for each such replicate, and a column for each parameter.

        Examples
        --------
        >>> list(study.ratios("fo", "focei").columns[:3])
        ['ka', 'CL', 'V']
        """
        a, b = self._paired(first, second)
        return a / b

    def compare(self, first: Key, second: Key, level: float = 0.95) -> pd.DataFrame:
        """The mean of ``ratios`` for each parameter, with its t interval and the test of its being 1.

        ``difference`` and ``p_difference`` are the paired comparison that suits a parameter near zero.

        Parameters
        ----------
        first, second
            Two arms, each named by its method or its model.
        level
            The intervals' coverage.

        Returns
        -------
        DataFrame
            A row for each parameter.

        Examples
        --------
        >>> list(study.compare("fo", "focei").columns[:4])
        ['ratio', 'lower', 'upper', 'p']
        """
        a, b = self._paired(first, second)
        n = len(a)
        ratios = a / b
        differences = a - b
        with np.errstate(invalid="ignore"):
            ratio = ratios.mean(skipna=False)
            error = ratios.sem(skipna=False)
        margin = quantile(fraction(level, "level"), n - 1) * error
        columns = {
            "ratio": ratio,
            "lower": ratio - margin,
            "upper": ratio + margin,
            "p": _t_test(ratio - 1, error, n),
            "difference": differences.mean(),
            "p_difference": _t_test(differences.mean(), differences.sem(), n),
        }
        return pd.DataFrame(columns).assign(n=n, failed=self.n - n)

    # Rival models

    def likelihood_ratios(self, null: str | None = None, alternative: str | None = None) -> pd.DataFrame:
        """``pn.anova``'s ``statistic p p_chisq`` between two nested models, by method and replicate.

        They are NaN where either fit failed. A study of two models needs no names: the smaller is the null.

        Parameters
        ----------
        null, alternative
            The names of the smaller and the larger model. A study of two models needs neither.

        Returns
        -------
        DataFrame
            A row for each method and replicate.

        Examples
        --------
        >>> models = {"base": fit, "weight": pn.refit(fit, fixed="V ~ log(Wt / 70)")}
        >>> pn.bootstrap(fit, 5, models=models, seed=1, n_jobs=1).likelihood_ratios().shape
        (5, 3)
        """
        sizes = {arm.model_name: len(arm.free) for arm in self._arms}
        if null is None and alternative is None and len(sizes) == 2:
            null, alternative = sorted(sizes, key=sizes.__getitem__)
        if null not in sizes or alternative not in sizes:
            raise ModelError(f"Name the null and the alternative among the study's models, {list(sizes)}.")
        if sizes[null] >= sizes[alternative]:
            raise ModelError(f"The alternative {alternative!r} must have more parameters than the null {null!r}.")
        llf = self.replicates["llf"].where(self._converged).to_numpy().reshape(self.n, -1)
        tables = {}
        for method in dict.fromkeys(arm.method_name for arm in self._arms):
            pair = [self._arm((name, method)) for name in (null, alternative)]
            if any(self._arms[k].options.get("priors") for k in pair):
                raise ModelError("A study keeps no penalties, so it cannot test fits with priors. Give priors=None.")
            stages = [self._arms[k].stages for k in pair]
            refuse_other_first_stage(*(both and both.first_stage for both in stages))
            small, large = (self._unfitted(self._arms[k]) for k in pair)
            refuse_incomparable(small, large)
            statistics = 2 * (llf[:, pair[1]] - llf[:, pair[0]])
            rows = [likelihood_ratio(value, small.problem.parameters, large.problem.parameters) for value in statistics]
            tables[method] = pd.DataFrame(rows, pd.RangeIndex(1, self.n + 1, name="replicate"))
        table = pd.concat(tables, names=["method"])
        return table.where(table["statistic"].notna(), axis=0)

    def _unfitted(self, arm: Arm) -> Unfitted:
        """What the arm's likelihood is of. Nothing is solved, since the model may fail on the example."""
        named = method_named(arm.method) if isinstance(arm.method, str) else None
        problem = Problem(arm.model, without_classes(arm.model, self._example), markov=bool(named and named.markov))
        method = named or default_method(problem.censored, arm.model)
        reml = arm.options.get("reml", False)
        settings = Settings(method.name, reml, None, 0, rtol=0.0, solver="auto", points=None, multistart=0, seed=0)
        return Unfitted(problem, settings)

    def power(self, null: str | None = None, alternative: str | None = None, alpha: float = 0.05) -> pd.DataFrame:
        """How often the likelihood-ratio test rejects the null, by method: its type I error if the null is the truth.

        - rate, lower, upper: the share rejected, with Wilson's 95% interval. rate_chisq: without the boundary mixture.
        - critical: the statistic's upper ``alpha`` quantile; under the null, the threshold that has that error.
        - negative: replicates in which the larger model fitted worse by over 0.1, a sign of local optima.

        Parameters
        ----------
        null, alternative
            The names of the smaller and the larger model. A study of two models needs neither.
        alpha
            The test's level.

        Returns
        -------
        DataFrame
            A row for each method.

        Examples
        --------
        >>> models = {"base": fit, "weight": pn.refit(fit, fixed="V ~ log(Wt / 70)")}
        >>> list(pn.bootstrap(fit, 5, models=models, seed=1, n_jobs=1).power().columns[:3])
        ['rate', 'lower', 'upper']
        """
        from statsmodels.stats.proportion import proportion_confint

        alpha = fraction(alpha, "alpha")
        rows = {}
        for method, table in self.likelihood_ratios(null, alternative).groupby("method", sort=False):
            table = table.dropna(subset="statistic")
            if table["p"].isna().any():
                raise ModelError(
                    "No chi-square test holds between different numbers of classes. Simulate from the null, and take "
                    "the critical value from the quantiles of likelihood_ratios().statistic."
                )
            n = len(table)
            rejected = table["p"] < alpha
            lower, upper = proportion_confint(rejected.sum(), n, method="wilson") if n else (np.nan, np.nan)
            rows[method] = {
                "rate": rejected.mean(),
                "lower": lower,
                "upper": upper,
                "rate_chisq": (table["p_chisq"] < alpha).mean(),
                "critical": table["statistic"].quantile(1 - alpha),
                "negative": (table["statistic"] < -LOCAL_OPTIMUM).sum(),
                "n": n,
                "failed": self.n - n,
            }
        return pd.DataFrame.from_dict(rows, orient="index").rename_axis("method")

    def __repr__(self) -> str:
        lines = [f"{self.kind.capitalize()} bootstrap: {self.n} replicates, seed {self.seed}", ""]
        lines.append(self.effort().to_string(float_format="{:.3g}".format))
        causes = self.failures.value_counts([*self._named_by, "cause"])
        if len(causes):
            lines += ["", "Failures:"]
        for (*arm, cause), count in causes.head(CAUSES_SHOWN).items():
            lines.append(f"  {count} by {', '.join(arm)}: {cause}")
        if len(causes) > CAUSES_SHOWN:
            lines.append("  and others: see .failures")
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        return f"<pre>{escape(repr(self))}</pre>"
