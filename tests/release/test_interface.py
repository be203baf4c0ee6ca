"""The commands, flags, exit statuses, metrics and Python names of every release are all still there."""

import json
from itertools import takewhile

import pytest

import trimtab
from tests.release import surface
from tests.release.frozen import RELEASES, ever_pinned, pinned
from tests.trimtab import commands
from trimtab.control import Policy, load_policy

STATE_FIELDS = ["start_batch_groups", "learning_rate_scale", "min_lend_groups", "signals"]


@pytest.fixture(scope="module")
def copy(copy_of):
    """The interface doesn't depend on the files, so one release's will do."""
    return copy_of(RELEASES[0])


@pytest.mark.parametrize("command", ever_pinned("commands"))
def test_a_command_keeps_its_arguments_and_flags(command):
    assert ever_pinned("commands")[command] - surface.command_line(*command.split()[1:]) == set()


def test_the_version_flag_gives_the_package_version():
    shown = commands.trimtab("--version")
    assert (shown.status, trimtab.__version__ in shown.stdout) == (0, True)


@pytest.mark.parametrize(
    "line",
    [
        "init full-run",
        "run missing.toml",
        "run job.toml --set=train.no_such_key=1",
        "run job.toml --out=full-run",
        "run job.toml --out=simulated-run --resume",
        "bench job.toml --out=profile.toml",
        "plan missing.toml",
        "calibrate missing.csv --out=new.toml",
        "simulate scenario.toml --policy=missing.toml",
        "compare missing.toml",
        "tune missing.toml --out=new.toml",
        "report missing",
        "advise missing.log",
        "score job.toml missing.jsonl",
        "export simulated-run --out=new",
    ],
)
def test_bad_input_exits_with_2_and_an_error_in_the_json(copy, line):
    command = copy.start(*line.split()).wait()
    assert (command.status, bool(command.json["error"])) == (2, True)


def test_an_unknown_flag_exits_with_2():
    assert commands.trimtab("plan", "--no-such-flag").status == 2


@pytest.fixture(scope="module")
def interrupted(copy):
    return copy.interrupted_simulation()


def test_ctrl_c_exits_with_130_and_leaves_a_summary(copy, interrupted):
    command, _ = interrupted
    assert (command.status, command.json["status"]) == (130, "interrupted")
    assert json.loads((copy.path / "interrupted-run/summary.json").read_text()) == command.json


def test_a_simulation_serves_every_metric_with_its_type_and_labels(interrupted):
    _, series = interrupted
    assert ever_pinned("metrics")["simulated"] - series == set()


@pytest.mark.parametrize("name", sorted(ever_pinned("shipped")["examples"]))
def test_a_shipped_example_keeps_its_name(copy, name):
    assert (copy.path / copy.answer(f"init new-{name} --example={name}")["job"]).is_file()


@pytest.mark.parametrize("name", sorted(ever_pinned("shipped")["policies"]))
def test_a_shipped_policy_keeps_its_name(name):
    assert isinstance(load_policy(name), Policy)


@pytest.mark.parametrize("name", sorted(ever_pinned("shipped")["profiles"]))
def test_a_shipped_profile_keeps_its_name(copy, name):
    changes = f"--set=profile={name} --set=gpus=64 --set=start.trainers=16"
    assert copy.answer(f"plan scenario.toml {changes}")["best"]["trainers"] >= 1


@pytest.mark.parametrize(("release", "name"), [(each, name) for each in RELEASES for name in pinned("python", each)])
def test_a_public_name_keeps_its_fields_and_takes_every_call_that_it_took(release, name):
    pin, thing = pinned("python", release)[name], surface.public_names()[name]
    if name == "trimtab.control.State":  # no doc shows its fields, and `initial_state` makes it; stored ones migrate
        pin = {"fields": STATE_FIELDS, "parameters": pin["parameters"][:2]}
    assert set(pin["fields"]) - set(surface.fields(thing)) == set()
    before, now = pin["parameters"], surface.parameters(thing)
    in_order = [[each.rstrip("=") for each in takewhile(lambda each: each[0] != "*", side)] for side in (before, now)]
    assert in_order[1][: len(in_order[0])] == in_order[0]
    assert {each.strip("*=") for each in before} <= {each.strip("*=") for each in now}
    required = [{each.lstrip("*") for each in side if not each.endswith("=")} for side in (before, now)]
    assert required[1] <= required[0]


def test_the_python_api_raises_input_error_for_bad_input(tmp_path):
    with pytest.raises(trimtab.InputError):
        trimtab.run(tmp_path / "missing.toml", out=tmp_path / "out")
    assert issubclass(trimtab.RunError, Exception)
