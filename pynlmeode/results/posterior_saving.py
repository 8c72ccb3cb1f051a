"""A posterior as plain data for a saved file, and back. Its draws are kept as they are in memory, bit for bit."""

from __future__ import annotations

import base64
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pynlmeode.problem.problem import Problem
from pynlmeode.results.frames import frame_from_plain, frame_to_plain
from pynlmeode.results.plain import from_plain, to_plain
from pynlmeode.results.posterior_draws import ChainValues, Draws
from pynlmeode.results.saving import model_from_plain, model_to_plain

_DOUBLES = "<f8"  # IEEE 754 doubles, least significant byte first


def draws_to_plain(stage: Draws) -> dict[str, Any]:
    """One stage of a posterior. The shapes of its arrays follow from the model, the data, and the two counts."""
    chains, draws = stage.values.theta.shape[:2]
    return {
        "model": model_to_plain(stage.problem.model),
        "data": frame_to_plain(stage.problem.data),
        "parameters": stage.problem.parameters.names,
        "names": to_plain(stage.names),
        "endpoints": stage.endpoints,
        "chains": chains,
        "draws": draws,
        "values": {name: _encoded(array) for name, array in stage.values._asdict().items()},
    }


def draws_from_plain(plain: Mapping[str, Any], file_format: int) -> Draws:
    """Bind the saved model to the saved data again, and give them their draws."""
    problem = Problem(model_from_plain(plain["model"], file_format), frame_from_plain(plain["data"]), markov=True)
    parameters = problem.parameters
    if plain["parameters"] != parameters.names:
        raise ValueError("its draws are not those of its model")
    shapes = {
        "theta": (len(parameters.free),),
        "omega_values": (sum(len(block.names) for block in parameters.blocks),),
        "eta": (problem.n_subjects, problem.n_effects),
        "deviance": (len(problem.model.endpoints),),
    }
    counts = (int(plain["chains"]), int(plain["draws"]))
    values = {name: _decoded(plain["values"][name]).reshape(*counts, *shape) for name, shape in shapes.items()}
    names = {str(own): str(reported) for own, reported in from_plain(plain["names"]).items()}
    return Draws(problem, ChainValues(**values), names, list(map(int, plain["endpoints"])))


def _encoded(array: NDArray) -> str:
    return base64.b64encode(np.asarray(array, _DOUBLES).tobytes()).decode("ascii")


def _decoded(text: str) -> NDArray:
    return np.frombuffer(base64.b64decode(text, validate=True), _DOUBLES).astype(float)
