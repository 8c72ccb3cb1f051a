import pytest

import pynlmeode as pn
from tests.models import THEOPH, theoph


@pytest.fixture(scope="session")
def fit():
    data = theoph()
    return pn.fit(THEOPH, data.assign(HEAVY=data["Wt"] > 70))
