import pytest

from tests.release.frozen import Copy


@pytest.fixture(scope="module")
def copy(tmp_path_factory):
    """Tests never write to the frozen files."""
    return Copy(tmp_path_factory.mktemp("copy"))
