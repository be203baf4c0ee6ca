"""Every kind of file is loaded in one way: with its neighbours and its package, and behind what is installed."""

import pickle
import subprocess
import sys

import pytest

from controller.policy import Policy
from trimtab.config.job import load_job
from trimtab.config.user_code.errors import BadCode
from trimtab.config.user_code.loading import load_named
from trimtab.config.user_code.logic import load_logic
from trimtab.live.launch import checked_job


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes files. What the test imports from them is forgotten afterwards."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    before = set(sys.modules)

    def write(files):
        for name, code in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(code)

    yield write
    for name in set(sys.modules) - before:
        if str(tmp_path) in str(vars(sys.modules[name]).get("__spec__")):
            del sys.modules[name]


PACKAGE = {"r1/__init__.py": "from .rewards import value", "r1/utils/__init__.py": "N = 7"}
LAYOUTS = {
    "a neighbour": ("mine.py", "from helper import N", {"helper.py": "N = 7"}),
    "a package": ("r1/rewards.py", "from .utils import N", PACKAGE),
    "a package by its name": (
        "r1/sub/mine.py",
        "from r1.n import N",
        {"r1/__init__.py": "", "r1/sub/__init__.py": "", "r1/n.py": "N = 7"},
    ),
    "a package with an installed name": (
        "json/mine.py",
        "from .n import N",
        {"json/__init__.py": "", "json/n.py": "N = 7"},
    ),
    "a package that can't be imported": ("big/mine.py", "N = 7", {"big/__init__.py": "import not_installed"}),
    "a plain folder": ("v1.0 é/mine.py", "from .json import N", {"v1.0 é/json.py": "N = 7"}),
    "an odd name": ("my-reward.v2.py", "N = 7", {}),
    "an installed name": ("tomlkit.py", "import tomlkit\nN = tomlkit.parse('n = 7')['n']", {}),
    "an installed neighbour": (
        "mine.py",
        "import this_one\nN = this_one.N",
        {"colorsys.py": "", "this_one.py": "from colorsys import rgb_to_hls\nN = 7"},
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_file_imports_what_it_means(tmp_path, write, layout):
    file, code, others = LAYOUTS[layout]
    write({file: f"{code}\ndef value():\n    return N"} | others)
    function = load_named(f"{tmp_path / file}:value", "function")
    assert function() == 7
    assert pickle.loads(pickle.dumps(function)) is function


def test_a_fresh_process_can_unpickle_a_function_that_has_no_importable_name(tmp_path, write):
    write({"a.b/mine.py": "from .n import N\ndef value():\n    return N", "a.b/n.py": "N = 7"})
    pickled = pickle.dumps(load_named(f"{tmp_path}/a.b/mine.py:value", "function"))
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer)())"
    assert subprocess.check_output([sys.executable, "-c", code], input=pickled) == b"7\n"


def test_a_file_shares_its_state_with_neighbours_but_not_with_a_namesake(tmp_path, write):
    write({"a/shop.py": "STOCK = []", "a/pay.py": "from shop import STOCK", "b/shop.py": "STOCK = [1]"})
    first, imported, other = (
        load_named(f"{tmp_path}/{file}.py:STOCK", "list") for file in ("a/shop", "a/pay", "b/shop")
    )
    assert (first is imported, first, other) == (True, [], [1])


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("mine.py", "a file and a class"),
        ("mine:A", "a file and a class"),
        ("no.py:A", "no file"),
        ("mine.py:B", "it has A"),
    ],
)
def test_a_wrong_name_is_explained(tmp_path, write, given, cause):
    write({"mine.py": "import os\nclass A: ..."})
    with pytest.raises(BadCode, match=cause):
        load_named(f"{tmp_path}/{given}", "class")


OWN = """
from scale import SCALE
from trainer.loss import trust_region
from .scale import SCALE as SAME

def loss(inputs):
    return SCALE * trust_region(inputs)[0]

class Logic:
    scale = SAME
    def propose(self, seen, signals): ...
"""


def test_a_loss_an_advantage_and_a_logic_import_their_neighbours(job, tmp_path, write):
    advantage = "from .scale import SCALE\ndef advantage(rewards):\n    return [SCALE * each for each in rewards]"
    write({"own/mine.py": OWN, "own/credit.py": advantage, "own/scale.py": "SCALE = 2"})
    keys = [f"algorithm.loss={tmp_path}/own/mine.py:loss", f"algorithm.advantage={tmp_path}/own/credit.py:advantage"]
    checked_job(load_job(job, keys), Policy())
    assert load_logic(f"{tmp_path}/own/mine.py:Logic").scale == 2
    write({"own/mine.py": OWN.replace("= SAME", "= SAME + 1")})
    assert load_logic(f"{tmp_path}/own/mine.py:Logic").scale == 3


def test_the_checks_warn_of_a_neighbour_that_an_import_does_not_get(job, tmp_path, write):
    def warnings(imports):
        write({"own/mine.py": f"{imports}\ndef score(response):\n    return 1"})
        checked = checked_job(load_job(job, [f"reward.function={tmp_path}/own/mine.py:score"]), Policy())
        return [each for each in checked.warnings if "from . import" in each]

    write({"own/statistics.py": "", "own/helper.py": "", "own/csv.py": ""})
    (warning,) = warnings("import helper, json\nfrom statistics import mean")
    assert "`from . import statistics`" in warning
    assert warnings("import helper, json\nfrom . import statistics") == []
