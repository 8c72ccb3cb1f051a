"""What a study simulates from: a model, a fit or a posterior."""

from __future__ import annotations

from pynlmeode.model.fitted import Fitted
from pynlmeode.model.model import Model
from pynlmeode.model.transforms import Kind
from pynlmeode.problem.problem import Problem
from pynlmeode.results.fit import Fit
from pynlmeode.results.fitted_model import model_at
from pynlmeode.results.posterior import Posterior

Source = Model | Fit | Posterior


def model_of(source: Source) -> Model:
    """The model that a source simulates."""
    if isinstance(source, Posterior):
        return source.joint_model
    return source.initial_model if isinstance(source, Fit) else source


def at_posterior_medians(posterior: Posterior) -> Model:
    """The posterior's joint model at the medians of the draws, with its data's coding and route of dosing.

    Correlations are at their means, which unlike medians always make a correlation matrix.
    """
    model = posterior.joint_model
    parameters = Problem(model, posterior.data).parameters
    draws = posterior.draws
    estimates = {}
    for entry in parameters.table:
        if not entry.held:
            column = draws[entry.name]
            estimates[entry.name] = float(column.mean() if entry.kind is Kind.CORRELATION else column.median())
    transforms = {name: parameter.transform.name for name, parameter in model.parameters.items()}
    return model_at(model, Fitted(estimates, (), transforms, parameters.coding.learnt(), parameters.routes))
