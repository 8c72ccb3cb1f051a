"""``Model``: one immutable description of the statistics, taken by every estimator and simulator."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from functools import cache, cached_property
from importlib import import_module
from textwrap import dedent, indent
from types import MappingProxyType
from typing import Any

from pynlmeode.data.columns import ROLES
from pynlmeode.data.events import SAME_ROW
from pynlmeode.errors import ModelError
from pynlmeode.model import arguments as reading
from pynlmeode.model.arguments import choose
from pynlmeode.model.correlation import Cor
from pynlmeode.model.covariance import Pd
from pynlmeode.model.distributions import Distribution, Hazard, Levelled, Normal
from pynlmeode.model.distributions.categories import level_symbols
from pynlmeode.model.fitted import Fitted
from pynlmeode.model.history_checks import refuse_calls_among_data, refuse_misused_calls
from pynlmeode.model.labels import LABELLING
from pynlmeode.model.language.equations import Formula
from pynlmeode.model.language.expression import PREVIOUS, ZERO, Expr, dependents, label, names, symbol, walk
from pynlmeode.model.language.factors import Factor
from pynlmeode.model.language.formula import LINEAR_PREDICTOR, Terms, formulas_as_text
from pynlmeode.model.language.history import CARRIED, DOSE, ETA, RECORDED, TAD, calls, effect_names, function_of
from pynlmeode.model.language.parser import Call, suggest
from pynlmeode.model.language.system import EquationSystem
from pynlmeode.model.mixture import modelled_shares, refuse_misuse
from pynlmeode.model.names import RESERVED, squeezed, typical_spellings
from pynlmeode.model.old_rules import OldRule
from pynlmeode.model.preparation import Preparation
from pynlmeode.model.transforms import TRANSFORMS, Transform
from pynlmeode.model.updating import updated_arguments
from pynlmeode.model.variance import ERRORS, Var

_SPELLINGS_OF_PI = typical_spellings(["pi"])


@dataclass(frozen=True)
class Endpoint:
    """One measured quantity: ``response`` is an expression in the data ``column``, and ``mean`` predicts it.

    It is normal with an ``error`` model; or else its formula states a ``distribution`` and its ``arguments``.
    """

    key: str | None
    column: str
    response: Expr
    mean: Expr
    error: str | Var | None
    formula: Formula  # as given, with defined names not written out
    distribution: Distribution = field(default_factory=Normal)
    arguments: tuple[Expr, ...] = ()

    @property
    def right_side(self) -> tuple[Expr, ...]:
        """The distribution's arguments, or else the mean."""
        return self.arguments or (self.mean,)

    @property
    def is_normal(self) -> bool:
        return isinstance(self.distribution, Normal)

    def qualified(self, name: str) -> str:
        return name if self.key is None else f"{name}[{self.key}]"


@dataclass(frozen=True)
class Parameter:
    name: str
    terms: Terms
    transform: Transform

    @property
    def label(self) -> str:
        """The name of the intercept on the scale on which it is estimated."""
        return self.name if self.transform.name == "identity" else f"{self.transform.name}({self.name})"


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A nonlinear mixed-effects model. It holds no data, and never changes: ``update`` returns a copy.

    ``formula``, ``equations`` and ``fixed`` may also be given already parsed (``Formula``, ``Equations``, and a dict of
    ``Terms``). The attributes of those names are always text.

    Parameters
    ----------
    formula
        ``"DV ~ cp"``, or a distribution as in ``"DV ~ Poisson(rate)"``; or a dict of them by the values of the
        ``endpoint`` column.
    equations
        Definitions and differential equations, one per line.
    fixed
        Formulas for the parameters, such as ``["ka + V ~ 1", "CL ~ log(WT / 70)"]``; the default is ``~ 1``.
    random
        A ``Pd*`` or a formula (``PdSymm``), or a dict of them by grouping column, outermost first.
    groups
        The grouping column, by default ``ID``.
    transform
        ``"identity"``, ``"log"`` or ``"logit"``, or a dict by parameter with ``"*"`` for the rest.
    error
        ``"additive"``, ``"proportional"``, ``"combined"`` or a ``Var*``; or a dict by endpoint.
    start, hold, bounds
        Starting values, fixed values and (low, high) limits by parameter name. A start of None only says that the name
        is a parameter.
    correlation
        A ``Cor*`` for the residuals.
    endpoint
        The column that tells several endpoints' rows apart.
    lloq
        Responses below this limit (a dict by endpoint if they differ) are censored.
    columns
        The column for each event role, such as ``{"TIME": "Time"}``.
    same_row
        ``"dose_first"``, ``"observe_first"`` or ``"dose_only"``, for rows with a dose and a response.
    interpolation
        ``"next"`` (default), ``"previous"`` or ``"linear"`` by column that varies in time.
    initial_covariance
        ``"first_interval"`` or ``"zero"``, for models with diffusion.
    functions
        Python callables to use in the text, by name.
    contrasts
        By factor, a name such as ``"contr.sum"`` or a matrix. ``"ordered(*)"`` stands for the other ordered factors and
        ``"*"`` for all the rest. The default is ``"contr.treatment"``.
    mixture
        Latent classes with their starting shares, as ``{"slow": 0.3, "fast": 0.7}``. The factor ``MIX`` is each
        subject's class. For shares that depend on covariates, give names that the equations define.
    labels, units
        What tables and figures show for a parameter or column, as ``{"CL": "Clearance"}`` and ``{"CL": "L/h"}``. The
        response of one of several endpoints is ``"DV[1]"``. Nothing is converted.
    fitted
        Set in ``fit.model``, to keep the fit's factor levels, centres and route of dosing.
    preparation
        Set for R's calls, to keep what they do to the data, such as taking a subset.
    old_rules
        Set when a file of an older format is loaded, to read its fit's own records as they were read then.

    Examples
    --------
    >>> equations = "cp = central / V; d/dt(central) = -CL * cp"
    >>> list(pn.Model("DV ~ cp", equations, fixed="V ~ log(WT / 70)", random="CL ~ 1", transform="log").parameters)
    ['V', 'CL']
    """

    formula: Any
    equations: Any = ""
    _: KW_ONLY
    fixed: Any = ()
    random: Any = None
    groups: str | Sequence[str] | None = None
    transform: str | Mapping[str, str] = "identity"
    error: str | Var | Mapping[Any, str | Var] = "additive"
    start: Any = None
    hold: Any = None
    bounds: Any = None
    correlation: Cor | None = None
    endpoint: str | None = None
    lloq: float | Mapping[Any, float] | None = None
    columns: Any = None
    same_row: str | None = None
    interpolation: Any = None
    initial_covariance: str = "first_interval"
    functions: Any = None
    contrasts: Any = None
    mixture: Any = None
    labels: Any = None
    units: Any = None
    fitted: Fitted | None = None
    preparation: Preparation | None = None
    old_rules: tuple[OldRule, ...] = ()

    system: EquationSystem = field(init=False)
    endpoints: tuple[Endpoint, ...] = field(init=False)
    fixed_terms: Mapping[str, Terms] = field(init=False)  # of the parameters that ``fixed`` names
    parameters: Mapping[str, Parameter] = field(init=False)
    has_calls: bool = field(init=False)  # whether it uses eta(), tad(), previous() or the like
    effects_in_eta: tuple[str, ...] = field(init=False)  # the names inside eta()
    bare_effects: tuple[str, ...] = field(init=False)  # those that are no parameter, and so have no typical value
    parameters_on_left: tuple[str, ...] = field(init=False)  # of a formula, as in boxcox(DV, lam)
    used_names: tuple[str, ...] = field(init=False)  # in the equations and the means, once definitions are written out
    grouping: tuple[str, ...] = field(init=False)
    levels: tuple[Pd, ...] = field(init=False)  # one for each grouping column, or none
    curves: tuple[Call, ...] = field(init=False)
    modelled_shares: tuple[Expr, ...] = field(init=False)  # of a mixture's classes, if the equations give them
    _given: Mapping[str, Any] = field(init=False)  # the arguments, as text or parsed as they came

    def __post_init__(self) -> None:
        given = reading.checked({name: getattr(self, name) for name in self.argument_names()})
        self._set(**given, _given=given)
        grouping, levels = reading.read_levels(self.random, self.groups)
        self._set(grouping=grouping, levels=levels, fixed_terms=MappingProxyType(reading.read_fixed(self.fixed)))
        in_formulas = [*self.fixed_terms, *reading.with_random_effects(levels)]
        own_pi = not _SPELLINGS_OF_PI.keys().isdisjoint([*in_formulas, *self.start, *self.hold])
        equations = reading.read_equations(self.equations, self.functions)
        self._set(system=reading.system_of(equations, own_pi or "pi" in equations.parameters))
        self._read_endpoints()
        self._read_parameters(in_formulas)
        self._check_options()
        self._set(modelled_shares=modelled_shares(self))
        self._check_calls()
        self._check_left_sides()
        self._set(equations=str(equations), fixed=formulas_as_text(self.fixed))

    def _set(self, **values: Any) -> None:
        vars(self).update(values)

    def _check_options(self) -> None:
        choose("same_row", self.same_row, (None, *SAME_ROW))
        choose("initial_covariance", self.initial_covariance, ("first_interval", "zero"))
        for column, how in self.interpolation.items():
            choose(f"interpolation[{column!r}]", how, ("next", "previous", "linear"))
        for role in self.columns:
            choose("A key of columns", role, ROLES)
        if not isinstance(self.correlation, Cor | None):
            raise ModelError('correlation must be a Cor* object, such as CorCAR1(form="~ TIME").')
        for rule in self.old_rules:
            choose("Each of old_rules", rule, tuple(OldRule))
        if self.mixture:
            refuse_misuse(self.mixture, [*self.parameters, *self.states, *self.system.lines["name"]], self.text_tests)
        if not isinstance(self.fitted, Fitted | None):
            raise ModelError("fitted is set by a fit, in fit.model. Leave it out, or give None.")
        if not isinstance(self.preparation, Preparation | None):
            raise ModelError("preparation is set when one of R's calls is translated. Leave it out, or give None.")

    def _check_calls(self) -> None:
        """Refuse eta(), tad(), previous() and the like where they have no meaning."""
        of_data = [endpoint.response for endpoint in self.endpoints]
        of_data += [terms.offset for terms in self._formulas()]
        of_data += [factor.expr for factor in self.factors()]
        for structure in (self.correlation, *(endpoint.error for endpoint in self.endpoints)):
            if isinstance(structure, Cor | Var):
                of_data += structure.covariates
        refuse_calls_among_data(of_data)
        if self.has_calls:
            refuse_misused_calls(self, self.modelled_expressions())

    def modelled_expressions(self) -> list[Expr]:
        """The equations and the formulas' right sides, with defined names written out."""
        return [*self.system.expressions(), *self._right_sides()]

    def _read_endpoints(self) -> None:
        several = isinstance(self.formula, Mapping)
        if several != (self.endpoint is not None) or not self.formula:
            raise ModelError('Several endpoints need a dict of formulas and a column: {1: "DV ~ cp"}, endpoint="DVID".')
        formulas = reading.read_formulas(self.formula, self.functions)
        keys = [label(key) if several else None for key in formulas]
        for name, given in (("error", self.error), ("lloq", self.lloq)):
            if isinstance(given, Mapping) and (extra := [key for key in given if label(key) not in keys]):
                raise ModelError(f"{name} names the endpoint {extra[0]!r}, which has no formula.")
        endpoints = []
        curves = list(self.system.equations.curves)
        for key, formula in zip(keys, formulas.values(), strict=True):
            if not (columns := names([formula.response])):
                raise ModelError(f"The left side of {formula} must name the response column.")
            if (limit := by_endpoint(self.lloq, key)) is not None:
                reading.number(limit, "lloq")
            endpoints.append(self._endpoint(key, columns[0], formula))
            curves += formula.curves
        texts = {key: str(formula) for key, formula in formulas.items()}
        self._set(formula=MappingProxyType(texts) if several else texts[None])
        self._set(endpoints=tuple(endpoints), curves=tuple(curves))

    def _endpoint(self, key: str | None, column: str, formula: Formula) -> Endpoint:
        error = by_endpoint(self.error, key)
        distribution = formula.distribution
        if distribution is None:
            if not isinstance(error, Var):
                choose("error" if key is None else f"error for endpoint {key}", error, ERRORS, "a Var* object")
            return Endpoint(key, column, formula.response, self.system.resolve(formula.mean), error, formula)

        shared_with_others = key is not None and not isinstance(self.error, Mapping)
        if error not in (None, "additive") and not shared_with_others:
            raise ModelError(f"{formula} states its distribution, so error={error!r} has no place. Leave it out.")
        arguments = tuple(map(self.system.resolve, formula.arguments))
        if isinstance(distribution, Levelled):
            distribution = replace(distribution, levels=level_symbols(key, distribution.n_levels(len(arguments))))
        if isinstance(distribution, Hazard):
            if self.system.lines["diffusion"]:
                raise ModelError(f"A model with diffusion needs a normal response, so it cannot take {formula}.")
            distribution = Hazard(key)
        mean = distribution.mean(*arguments)
        return Endpoint(key, column, formula.response, mean, None, formula, distribution, arguments)

    def _right_sides(self) -> list[Expr]:
        return [expr for endpoint in self.endpoints for expr in endpoint.right_side]

    def _read_parameters(self, in_formulas: list[str]) -> None:
        """A name is a parameter if ``fixed``, ``random``, ``start``, ``hold`` or the equations say so."""
        taken = {"t", *self.system.states, *self.system.lines["name"]}
        nodes = walk(self.modelled_expressions())
        used = [node.value for node in nodes if node.op == "symbol" and isinstance(node.value, str)]
        left_sides = [names([endpoint.response]) for endpoint in self.endpoints]
        transforming = [name for side in left_sides if len(side) > 1 for name in side]
        with_values = self._named_in_values([*used, *taken, *transforming])
        self._read_calls([node for node in nodes if function_of(node)], {*used} - taken, with_values)

        declared = [*(name for name in in_formulas if name not in self.bare_effects), *with_values]
        declarable = {*used, *transforming} - taken
        declared += [name for name in self.system.equations.parameters if name in declarable]
        on_left = [name for name in dict.fromkeys(declared) if name in transforming]
        used += [name for name in on_left if name not in used]
        self._set(used_names=tuple(used), parameters_on_left=tuple(on_left))
        for name in declared:
            if name in taken:
                raise ModelError(f"{name!r} is given as a parameter, but it is the time, a state or a defined name.")
            if name == LINEAR_PREDICTOR and name not in used:
                raise ModelError(
                    'Only pn.lme and pn.gls take one-sided formulas. Name the parameters, as in "CL + V ~ 1".'
                )
            if name not in used:
                self._refuse_modelled_variance({name})
                undeclared = [other for other in used if other not in declared]
                hint = suggest(name, undeclared) or suggest(name, [other for other in declared if other in used])
                raise ModelError(f"Parameter {name!r} is not used in the formula or the equations.{hint}")
            if RESERVED.fullmatch(name):
                raise ModelError(f"{name!r} is the name of a residual parameter. Rename it in the equations.")
        transforms = self.transform if isinstance(self.transform, Mapping) else {"*": self.transform}
        for name, transform in transforms.items():
            choose("transform", transform, tuple(TRANSFORMS))
            if name != "*" and name not in declared:
                raise ModelError(f"transform names {name!r}, which is not a parameter.{suggest(str(name), declared)}")
        default = transforms.get("*", "identity")
        parameters = {
            name: Parameter(name, self.fixed_terms.get(name, Terms()), TRANSFORMS[transforms.get(name, default)])
            for name in declared
        }
        self._set(parameters=MappingProxyType(parameters))

    def _read_calls(self, found: list[Expr], inputs: set[str], with_values: list[str]) -> None:
        """Note these calls of eta() and its kin. A name in eta() that is not among the ``inputs`` is a bare effect."""
        in_eta = effect_names(found)
        bare = [name for name in in_eta if name not in inputs]
        self._set(has_calls=bool(found), effects_in_eta=tuple(in_eta), bare_effects=tuple(bare))
        for name in bare:
            if name in self.fixed_terms or name in with_values:
                raise ModelError(
                    f"{name!r} is only a random effect, eta({name}), with no typical value for fixed, start or hold. "
                    f'Its size is "sd({name})".'
                )

    def _named_in_values(self, known: list[str]) -> list[str]:
        """The parameters whose typical values ``start`` and ``hold`` name. Other keys wait for the data."""
        spellings = typical_spellings(known)
        found = []
        for key in (*self.start, *self.hold):
            if isinstance(key, int):
                continue
            if not isinstance(key, str):
                raise ModelError(f"The keys of start and hold are parameter names, not {key!r}.")
            if squeezed(key) in spellings:
                found.append(spellings[squeezed(key)])
            elif "." not in key and not RESERVED.fullmatch(key) and LINEAR_PREDICTOR not in known:
                found.append(key)
        return found

    def has_parameters_on_left(self, endpoint: Endpoint) -> bool:
        return bool(self.parameters_on_left) and not set(self.parameters_on_left).isdisjoint(names([endpoint.response]))

    def _check_left_sides(self) -> None:
        """A parameter on the left is one number for all subjects, and transforms a normal response."""
        for endpoint in filter(self.has_parameters_on_left, self.endpoints):
            name = next(name for name in self.parameters_on_left if name in names([endpoint.response]))
            cause = f"The left side of {endpoint.formula} uses the parameter {name!r}"
            if endpoint.column in self.parameters:
                raise ModelError(f"{cause} before any column. Write it so that the response comes first.")
            if not endpoint.is_normal:
                raise ModelError(f"{cause}, which needs a normal response. Write a number for {name}.")
            if self.system.lines["diffusion"]:
                raise ModelError(f"{cause}, which a model with diffusion cannot estimate. Write a number for {name}.")
        for name in self.parameters_on_left:
            terms = self.parameters[name].terms
            if any(terms.terms) or terms.offset is not ZERO or name in reading.with_random_effects(self.levels):
                raise ModelError(f"{name!r} is on a formula's left side, so it can have no covariate or random effect.")

    def refuse_modelled_variance(self, columns: Sequence[str]) -> None:
        """A variance function may name a parameter, state or definition only if one of these data columns is meant."""
        own = {*self.parameters, *self.states, *self.system.lines["name"]}
        if any(isinstance(endpoint.error, Var) for endpoint in self.endpoints):
            self._refuse_modelled_variance(own - set(columns))

    def _refuse_modelled_variance(self, own: set[str]) -> None:
        covariates = [expr for e in self.endpoints if isinstance(e.error, Var) for expr in e.error.covariates]
        for name in filter(own.__contains__, names(covariates)):
            raise ModelError(
                f"A variance function takes fitted(.) and data columns, and {name!r} is neither: it belongs to the "
                'model. For an SD that is any expression, such as W, write the formula as "DV ~ Normal(cp, W)" and '
                "leave out error and sigma."
            )

    @cached_property
    def is_linear(self) -> bool:
        """Whether this is a model as ``lme`` and ``gls`` make: its mean is a sum of terms, and nothing more."""
        if len(self.endpoints) > 1 or self.endpoints[0].right_side != (symbol(LINEAR_PREDICTOR),):
            return False
        return LINEAR_PREDICTOR in self.parameters and self.parameters[LINEAR_PREDICTOR].transform.name == "identity"

    @cached_property
    def states(self) -> tuple[str, ...]:
        """The states, in the order that ``CMT`` counts them."""
        return self.system.states

    @cached_property
    def hazards(self) -> dict[int, Hazard]:
        """The distributions of the time-to-event endpoints, by their positions among the endpoints."""
        distributions = [endpoint.distribution for endpoint in self.endpoints]
        return {k: one for k, one in enumerate(distributions) if isinstance(one, Hazard)}

    @cached_property
    def follows_time(self) -> bool:
        """Whether a subject's records are solved in order of time, as they are for states and for hazards."""
        return bool(self.states or self.hazards)

    @cached_property
    def carries(self) -> bool:
        """Whether anything passes from each record to the next, through carried() or empty()."""
        return bool(self.system.lines["empty"] or (self.has_calls and calls(self.modelled_expressions(), CARRIED)))

    @cached_property
    def individual_constants(self) -> list[str]:
        """In a model with states, the defined names that they need, which have a random effect and no state or time."""
        defined = self.system.lines["name"]
        dynamics = [expr for kind, lines in self.system.lines.items() if kind != "name" for expr in lines.values()]
        needed = set(walk([*dynamics, *self._right_sides()])) if self.states else set()
        effects = [*map(symbol, reading.with_random_effects(self.levels)), *calls(needed, ETA)]
        changing = [*map(symbol, ("t", *self.states)), *calls(needed, TAD, DOSE, CARRIED, RECORDED, PREVIOUS)]
        constants = dependents(defined.values(), effects) - dependents(defined.values(), changing)
        return [name for name, expr in defined.items() if expr in needed and expr in constants]

    def _formulas(self) -> list[Terms]:
        random = [terms for pd in self.levels for block in pd.blocks for terms in block.terms.values()]
        return [*(parameter.terms for parameter in self.parameters.values()), *random]

    def factors(self) -> list[Factor]:
        """The factors of every term in ``fixed`` and ``random``."""
        return [factor for terms in self._formulas() for term in terms.terms for factor in term]

    def _expressions(self) -> list[Expr]:
        """All that the formulas, the equations and the terms in ``fixed`` and ``random`` compute."""
        exprs = [expr for endpoint in self.endpoints for expr in (endpoint.response, *endpoint.right_side)]
        exprs += [*self.system.expressions(), *(terms.offset for terms in self._formulas())]
        return exprs + [factor.expr for factor in self.factors()]

    @cached_property
    def text_tests(self) -> tuple[Expr, ...]:
        """Every comparison of data with text, such as ``SEX == "F"``."""
        covariates = [expr for e in self.endpoints if isinstance(e.error, Var) for expr in e.error.covariates]
        return tuple(node for node in walk([*self._expressions(), *covariates]) if node.op == "level")

    def data_names(self) -> list[str]:
        """The names that must be columns of the data, event columns apart."""
        exprs = self._expressions()
        exprs += [symbol(call.value[1]) for call in calls(exprs, RECORDED)] if self.has_calls else []
        groups = [*self.grouping, *filter(None, [self.endpoint])]
        for structure in (self.correlation, *(endpoint.error for endpoint in self.endpoints)):
            if isinstance(structure, Cor | Var):
                exprs, groups = exprs + structure.covariates, [*groups, *structure.groups]
        taken = {"t", *self.parameters, *self.states}
        return list(
            dict.fromkeys([*(name for name in names(exprs) if isinstance(name, str) and name not in taken), *groups])
        )

    @cached_property
    def plain_covariates(self) -> frozenset[str]:
        """The data names that the equations take as they come: no test of the data picks out or replaces a value."""
        roots = self.modelled_expressions()
        own = [symbol(name) for name in ("t", *self.parameters, *self.states)]
        own += calls(roots, ETA, TAD, DOSE, CARRIED, RECORDED)
        modelled = dependents(roots, own)
        tests = [node for node in walk(roots) if node.op in ("lt", "le", "eq", "level") and node not in modelled]
        taken = walk(roots, lambda node: node.op == "select" and node.args[0] not in modelled)
        return frozenset(node.value for node in taken if node.op == "symbol").difference(names([*own, *tests]))

    @classmethod
    @cache
    def argument_names(cls) -> tuple[str, ...]:
        return tuple(f.name for f in fields(cls) if f.init)

    def arguments(self) -> dict[str, Any]:
        """Keyword arguments that build this model again. What was given already parsed stays so."""
        found = {name: dict(value) if isinstance(value, Mapping) else value for name, value in self._given.items()}
        for name in ("fitted", "preparation", "mixture"):
            if found[name] is None:
                del found[name]
        for name in ("contrasts", "old_rules", *LABELLING):
            if not found[name]:
                del found[name]
        return found

    def text_arguments(self) -> dict[str, Any]:
        """``arguments``, with the formulas and equations as text."""
        formula = dict(self.formula) if isinstance(self.formula, Mapping) else self.formula
        return self.arguments() | {"formula": formula, "equations": self.equations, "fixed": self.fixed}

    def update(self, **changes: Any) -> Model:
        """A copy with these arguments replaced, except that ``start``, ``hold``, ``bounds`` and ``fixed`` are merged.

        They are merged by name, and None for a name removes it: ``hold={"ka": None}`` frees ``ka``, and
        ``fixed="CL ~ 1"`` or ``fixed={"CL": None}`` takes away the covariates of ``CL``. None for a whole argument
        clears it. Values go with their parameter, covariate or random effect when that leaves the model.

        Parameters
        ----------
        changes
            Arguments of ``Model``. ``labels`` and ``units`` are merged by name too.

        Returns
        -------
        Model
            The copy.

        Examples
        --------
        >>> dict(model.update(start={"ka": 1}).start)
        {'CL': 2.7, 'V': 31.0, 'ka': 1.0}
        """
        return Model(**updated_arguments(self, changes))

    def replace(self, **changes: Any) -> Model:
        """A copy with these arguments replaced whole, and nothing merged.

        Parameters
        ----------
        changes
            Arguments of ``Model``.

        Returns
        -------
        Model
            The copy.

        Examples
        --------
        >>> dict(model.replace(start={"ka": 1}).start)
        {'ka': 1.0}
        """
        return Model(**(self.arguments() | changes))

    def individualize(self, data: Any) -> Any:
        """One patient under this model, as ``Fit.individualize`` gives; for a published model, with no fit.

        Parameters
        ----------
        data : DataFrame
            The patient's doses, covariates and any measurements. ``start`` and ``hold`` must give the population's
            values: the typical ones, each SD, and the residual error if anything was measured.

        Returns
        -------
        Individual
            With the patient's ``parameters``, and the methods ``predict`` and ``dose_for``.

        Examples
        --------
        >>> start = {"CL": 5, "V": 50, "sd(CL)": 0.3, "sigma": 1}
        >>> model = pn.Model("DV ~ x / V", "d/dt(x) = -CL / V * x", random="CL ~ 1", transform="log", start=start)
        >>> patient = model.individualize(pd.DataFrame({"TIME": [0, 8], "AMT": [1000, 0], "DV": [None, 7.0]}))
        >>> print(round(patient.parameters["CL"], 1))
        6.3
        """
        # The work needs data and the solver, of which this layer knows nothing.
        return import_module("pynlmeode.results.published").individualize(self, data)

    def following(self, old_rules: Iterable[OldRule]) -> Model:
        """The model with just these old rules, and otherwise today's; for the package's own use."""
        rules = tuple(sorted(set(old_rules)))
        return self if rules == self.old_rules else self.replace(old_rules=rules)

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (self.arguments(),)

    def __repr__(self) -> str:
        defaults = {f.name: f.default for f in fields(self)}
        arguments = self.text_arguments()
        lines = [f"    {arguments.pop('formula')!r},"]
        for name, value in arguments.items():
            if name == "equations" and value:
                lines.append(f'    equations="""\n{indent(dedent(value).strip(), " " * 8)}\n    """,')
            elif name == "fitted":
                lines.append("    # with a fit's factor levels, centres and route of dosing")
            elif value and value != defaults[name]:
                lines.append(f"    {name}={list(value) if name == 'functions' else value!r},")
        return "\n".join(["Model(", *lines, ")"])


def by_endpoint(given: Any, key: str | None) -> Any:
    """An argument's value for one endpoint, whether it was given once or in a dict."""
    return {label(k): value for k, value in given.items()}.get(key) if isinstance(given, Mapping) else given  # type: ignore[arg-type]


def _rebuild(arguments: dict[str, Any]) -> Model:
    return Model(**arguments)
