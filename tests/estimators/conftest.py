import pytest

import pynlmeode as pn
from tests.models import THEOPH, theoph

EVERY_METHOD = pytest.mark.parametrize("method", ["focei", "foce", "fo", "laplace", "agq", "lb"])


@pytest.fixture(scope="module")
def base():
    return pn.fit(THEOPH, theoph())
