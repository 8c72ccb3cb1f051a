import os

import pytest

from r_compat import cases


def require(available, what):
    """Users without it skip the test; in CI its absence is a failure."""
    if not available:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


@pytest.fixture(scope="session")
def reference():
    require(cases.REFERENCE.is_dir(), "the reference cases")
    return cases
