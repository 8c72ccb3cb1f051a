"""A misspelt name gets the right one as a hint."""

import pytest

import pynlmeode as pn


@pytest.mark.parametrize(("wrong", "right"), [("poisson", "Poisson"), ("Bernouli", "Bernoulli"), ("epx", "exp")])
def test_a_misspelt_distribution(wrong, right):
    with pytest.raises(pn.ModelError, match=f"Did you mean '{right}'"):
        pn.Model(f"DV ~ {wrong}(b)", start={"b": 1})


@pytest.mark.parametrize("argument", ["hold", "start"])
@pytest.mark.parametrize("declared", [{}, {"fixed": "base + slope ~ 1"}])
def test_a_misspelt_parameter_whether_or_not_it_is_declared(argument, declared):
    with pytest.raises(pn.ModelError, match="Did you mean 'slope'"):
        pn.Model("DV ~ Poisson(exp(base + slope * TIME))", **declared, **{argument: {"slop": 1}})
