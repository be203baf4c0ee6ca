from importlib.util import find_spec

import pytest

from tests import warm
from trimtab.config.shipped import write_example


@pytest.fixture
def job(tmp_path):
    """A copy of the quickstart."""
    write_example("quickstart", tmp_path / "job")
    return tmp_path / "job" / "job.toml"


@pytest.fixture
def warm_workers(monkeypatch):
    """For a run that the test starts through Python, and not as a `Command`."""
    for variable, value in warm.environment().items():
        monkeypatch.setenv(variable, value)


# vLLM's environment has no TRL, whose templates these files read as they are collected.
NEED_TRL = [
    "episodes/environments/test_every_template.py",
    "episodes/environments/test_model_families.py",
    "data/test_chat_template.py",
]
collect_ignore = [] if find_spec("trl") else NEED_TRL
