"""``simulate``: new data sets from a model or a fit."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from pynlmeode.errors import ModelError
from pynlmeode.likelihood.evaluator import Numerics
from pynlmeode.model.mixture import MIX
from pynlmeode.model.model import Model
from pynlmeode.problem.carried import warn_of_hidden_doses
from pynlmeode.results.fit import Fit
from pynlmeode.results.posterior import Posterior
from pynlmeode.results.prediction import Output, output_expressions, output_names
from pynlmeode.studies.arguments import generator, whole_number
from pynlmeode.studies.events.mixture import event_simulator_for
from pynlmeode.studies.events.simulator import protocol_named
from pynlmeode.studies.mixture_simulator import simulator_for
from pynlmeode.studies.simulated_data import renumbered
from pynlmeode.studies.simulator import RTOL
from pynlmeode.studies.sources import model_of


def simulate(
    source: Model | Fit | Posterior,
    data: pd.DataFrame | None = None,
    n: int = 1,
    seed: Any = None,
    *,
    error: bool = True,
    random: bool = True,
    uncertainty: Any = False,
    censor: bool | None = None,
    output: Output = None,
    renumber: bool = False,
    events: str | None = None,
    event_times: str | None = None,
    rtol: float = RTOL,
    threads: int | None = None,
) -> pd.DataFrame:
    """The data's rows ``n`` times, with new subjects and a new response in each; the column ``SIM`` counts from 1.

    Parameters
    ----------
    source
        A fit, or a model whose ``start`` and ``hold`` give every value; or a posterior, of which each replicate takes
        one draw.
    data
        The design; by default the fit's own. A missing response stays missing, unless the design has none at all.
    n
        The number of replicates.
    seed
        For the random numbers.
    error
        Whether to draw the response from its distribution; otherwise it is that distribution's mean.
    random
        Whether to draw random effects and any system noise.
    uncertainty
        Draw the population's parameters anew for each replicate: ``True`` from the fit's standard errors, or from the
        draws of a bootstrap, of ``pn.sir`` or of a posterior; or from the rows of a table by parameter name.
    censor
        Whether to apply the limits of quantification, and mark them in ``CENS``; by default, if there is error.
    output
        Further columns: ``"IPRED"``, ``"PRED"``, states, defined names or individual parameters.
    renumber
        Number the subjects through all replicates, so that the whole result can be fitted as one study.
    events
        For a Hazard, ``"single"`` if the first event ends the follow-up, or ``"repeated"``.
    event_times
        For a Hazard, ``"exact"``, or ``"visits"`` to report an event as DV = 2 on the endpoint's next row. Both follow
        the events in the data, or else in the fit's; without any, events are repeated and exact.
    rtol
        The integrators' relative tolerance.
    threads
        By default, as many as pay. The result does not depend on it.

    Returns
    -------
    DataFrame
        The data's columns, with ``SIM`` and any ``output``.

    Examples
    --------
    >>> pn.simulate(fit, pn.regimen(320, [1, 12], subjects=5), n=3, seed=1).shape
    (45, 6)
    """
    n = whole_number(n, "n")
    rng = generator(seed)
    if not isinstance(source, Model | Fit | Posterior):
        kind = type(source).__name__
        raise ModelError(f"simulate takes a Model or a Fit or a Posterior, and then the data; not {kind}.")
    model = model_of(source)
    numerics = Numerics(rtol, source.settings.solver if isinstance(source, Fit) else "auto", threads)
    if data is None and not isinstance(source, Model):
        data = source.data
    if model.mixture:  # the class is always given, as text
        output = [name for name in output_names(output) if name != MIX]
    quantities = [name for name in output_names(output) if name not in ("PRED", "IPRED")]
    simulator = simulator_for(source, data, output_expressions(model, quantities), numerics)
    simulator.refuse_too_many(n)
    warn_of_hidden_doses(simulator.problem.schedule)
    theta = simulator.theta(random, error)

    # Each source of variation has its own stream, so that switching one off leaves the others' draws as they were.
    for_theta, for_subjects, for_error = rng.spawn(3)
    drawn = simulator.thetas(theta, n, for_theta, uncertainty)
    protocol = protocol_named(model, events, event_times)
    if model.hazards and error:
        with_events = event_simulator_for(simulator, protocol)
        eta = with_events.simulator.effects(drawn, n, for_subjects, random)
        replicates = with_events.draw(drawn, eta, for_error, censor is None or censor)
        return with_events.table(replicates, output_names(output), drawn, eta, renumber)
    values = simulator.true_values(drawn, n, for_subjects, random)
    y = simulator.measured(drawn, values, for_error if error else None)

    frame = simulator.frame(y, error if censor is None else censor, drawn=error)
    n_rows = len(simulator.data)
    frame["SIM"] = np.repeat(np.arange(1, n + 1), n_rows)
    for name, column in simulator.latent_columns().items():
        frame[name] = column
    for name in output_names(output):
        if name == "PRED":
            simulator.refuse_if_markov('output="PRED"')
            found = simulator.population_values(theta, rng)
        elif name == "IPRED":
            found = values[:, :, 0]
        else:
            found = values[:, :, simulator.first_output + quantities.index(name)]
        column = np.full((n, n_rows), np.nan)
        column[:, simulator.problem.rows] = found
        frame[name] = column.ravel()
    grouping = simulator.problem.observations.grouping
    if renumber and grouping:
        frame[grouping[0]] = renumbered(simulator.data, grouping[0], n)
    return frame
