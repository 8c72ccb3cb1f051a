import pytest

from pynlmeode import read


@pytest.fixture
def read_text(tmp_path):
    def write_and_read(text, **options):
        path = tmp_path / "study.csv"
        path.write_bytes(text.encode())
        return read(path, **options)

    return write_and_read
