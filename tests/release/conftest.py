from functools import cache

import pytest

from tests.release.frozen import RELEASES, Copy


@pytest.fixture(scope="module")
def copy_of(tmp_path_factory):
    """Gives a module's one copy of a release, as tests never write to the frozen files."""
    return cache(lambda release: Copy(release, tmp_path_factory.mktemp(release)))


@pytest.fixture(scope="module", params=RELEASES)
def copy(request, copy_of):
    """Runs a test on every release. With `indirect=["copy"]`, it runs on the releases that its cases name."""
    return copy_of(request.param)
