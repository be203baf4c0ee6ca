import os
import signal

import pytest
from hypothesis import settings

from trimtab.heavy_imports import heavy_imports

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112, or a test that runs beside them would starve them

# Started in the background, pytest ignores Ctrl-C, and so would every command that a test interrupts.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collecting imports torch and transformers. Each sleep of an engine would have their objects walked again."""
    with heavy_imports():
        return (yield)


def pytest_collection_modifyitems(items):
    """Whole runs go first, so that the short tests even out the two processes' work at the end."""
    items.sort(key=lambda item: item.path.parent.name not in ("checkpoints", "cluster", "live", "release", "tuning"))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A folder with a random Llama whose own generation config asks for top-p and top-k."""
    from tests.models import random_llama

    model, folder = random_llama(seed=0), tmp_path_factory.mktemp("tiny-model")
    model.generation_config.update(do_sample=True, top_p=0.3, top_k=3, temperature=0.2, repetition_penalty=1.5)
    model.save_pretrained(folder)
    return str(folder)
