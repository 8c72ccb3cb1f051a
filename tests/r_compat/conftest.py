import pytest

from r_compat import session
from tests.conftest import has_r, require


@pytest.fixture(scope="session")
def r():
    """Evaluates R code, with nlme attached."""
    require(has_r(), "R and rpy2")
    session.interface()
    from rpy2 import robjects

    robjects.r("library(nlme)")
    return robjects.r
