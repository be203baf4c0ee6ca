import json
import time
from pathlib import Path
from wsgiref.util import setup_testing_defaults

import optuna
import pytest

from controller.policy import Policy
from tests.trimtab.commands import Command, free_port, trimtab
from tests.trimtab.tuning.conftest import PASSWORD
from trimtab.config.policy_file import load_policy
from trimtab.config.study_address import StudyAddress
from trimtab.tuning.output import check_writable, write_policy
from trimtab.tuning.study import EARLIER_VALUES, Study

POOR = "guards.change_cost_steps = 5000.0\n"


def arguments(scenario, trials, *more, out="tuned.toml"):
    return "tune", scenario, f"--out={scenario.parent / out}", f"--trials={trials}", "--seeds=1", "--json", *more


def trials_in(url):
    return optuna.load_study(study_name="trimtab", storage=url).trials


def dashboard(url, path):
    import optuna_dashboard  # vLLM's environment collects this file too

    setup_testing_defaults(request := {"PATH_INFO": path})
    return json.loads(b"".join(optuna_dashboard.wsgi(optuna.storages.RDBStorage(url))(request, lambda *_: None)))


def test_a_poor_policy_is_mended_within_its_own_narrowing_and_the_study_goes_on(scenario, tmp_path):
    narrowed = '[tune]\nestimation = "pinned"\nguards.verify_steps = [2, 4]\n"guards.ess_floor" = [0.3, 0.4]\n'
    (base := tmp_path / "poor.toml").write_text(f"{POOR}estimation.min_samples = 3\n{narrowed}")
    result = (command := trimtab(*arguments(scenario, 11, f"--policy={base}"))).json
    assert result["held_out_gain"] > 1.2
    assert sum(result["importances"].values()) == pytest.approx(1)
    tuned, text = load_policy(result["policy"]), (tmp_path / "tuned.toml").read_text()
    assert tuned.estimation == load_policy(str(base)).estimation
    assert (2 <= tuned.guards.verify_steps <= 4, 0.3 <= tuned.guards.ess_floor <= 0.4) == (True, True)
    assert all(part in text for part in (str(scenario), "tuned.db", f"{result['held_out_gain']:.3f}", "any change"))
    assert trials_in(result["study"])[0].user_attrs["values"]["guards.change_cost_steps"] == 5000
    assert all(key in Path(result["plots"]).read_text() for key in result["importances"])
    assert all(f"{stage}: " in command.stderr for stage in ("Trials", "Final", "Held out"))
    assert len(dashboard(result["study"], "/api/studies/1")["trials"]) == 11

    assert trimtab(*arguments(scenario, 2, f"--policy={base}")).json["trials"] == 13
    other = trimtab(*arguments(scenario, 1))
    assert other.status == 2
    assert "another search space: estimation.min_samples is 3 there and 2 here" in other.stderr


def test_with_nothing_to_gain_it_writes_the_base_policy(scenario, tmp_path):
    result = trimtab(*arguments(scenario, 4, "--policy=static")).json
    assert (result["held_out_gain"], result["improved"]) == (1.0, False)
    assert "nothing to gain" in result["finding"]
    assert load_policy(result["policy"]) == load_policy("static")


@pytest.mark.parametrize("values", EARLIER_VALUES["autopilot"])
def test_a_study_of_autopilot_from_an_earlier_release_goes_on(tmp_path, values):
    address, earlier = (
        StudyAddress.of(f"{tmp_path}/study.db"),
        load_policy("autopilot").changed(values),
    )
    stored = (study := Study(address, "s", earlier)).optuna.user_attrs["trimtab"]
    stored["space"] |= {key: values[key] for key in ("learning_rate.kl_budget", "planner.bias_per_kl")}  # not searched
    study.optuna.set_user_attr("trimtab", stored)
    assert Study(address, "s", load_policy("autopilot")).space.base == earlier


def test_killing_it_loses_no_finished_trial_and_leaves_no_process(scenario, tmp_path):
    url = f"sqlite:///{tmp_path}/tuned.db"
    command = Command(*arguments(scenario, 40, "--jobs=2"), cold=True)
    while not command.process.stderr.readline().startswith("Trials: 4 "):
        assert command.process.poll() is None
    finished = {trial.number: trial.value for trial in trials_in(url) if trial.value}
    assert command.kill_and_find_survivors() == []
    assert trimtab(*arguments(scenario, 1)).json["trials"] > len(finished) >= 4
    assert finished.items() <= {trial.number: trial.value for trial in trials_in(url)}.items()


@pytest.mark.parametrize("database", ["sqlite", "postgresql"])
def test_two_processes_share_one_study_and_its_password_shows_nowhere(scenario, tmp_path, request, database):
    url = request.getfixturevalue("postgresql") if database == "postgresql" else f"sqlite:///{tmp_path}/shared.db"
    both = [
        Command(*arguments(scenario, 4, "--jobs=1", "--study", url, out=f"{name}.toml"), cold=True) for name in "ab"
    ]
    while len(both[0].processes()) < 2 and both[0].process.poll() is None:
        time.sleep(0.05)
    shown = [" ".join(process.cmdline()) for process in both[0].processes()]
    assert [command.wait().status for command in both] == [0, 0], both[0].stderr + both[1].stderr
    trials = trials_in(url)
    assert len(trials) == 8 == max(command.json["trials"] for command in both)
    assert trials[0].params["guards.payback_factor"] == Policy().guards.payback_factor
    shown += [command.stdout + command.stderr for command in both] + [
        file.read_text() for file in tmp_path.glob("*.toml")
    ]
    assert PASSWORD not in "".join(shown)


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://me:hunter2@127.0.0.1:{port}/db",
        "postgresql://me@127.0.0.1:{port}/db?password=hunter2",
        "postgresql://me:hunter2@127.0.0.1:port/db",
        "postgresql://me:x@hunter2@127.0.0.1:{port}/db",
        "nonsense://me:hunter2@127.0.0.1/db",
    ],
)
def test_a_study_that_cant_be_opened_exits_2_without_its_password(scenario, url):
    command = trimtab(*arguments(scenario, 1, f"--study={url.format(port=free_port())}"))
    assert command.status == 2
    assert "127.0.0.1" in command.stderr
    assert "hunter2" not in command.stdout + command.stderr


@pytest.mark.parametrize(
    ("tune", "cause"),
    [
        ("guards.min_gian = [0, 1]", "guards.min_gian is not a number that can be tuned"),
        ("guards.payback_factor = [0.5, 0.1]", '"pinned" or [low, high]'),
        ("guards.max_change_factor = [0.5, 2]", "can't be 0.5"),
        ("guards.verify_steps = [1.5, 2]", "can't be 1.5"),
    ],
)
def test_a_bad_narrowing_names_the_cause(scenario, tmp_path, tune, cause):
    (tmp_path / "base.toml").write_text(f"[tune]\n{tune}")
    command = trimtab(*arguments(scenario, 1, f"--policy={tmp_path}/base.toml"))
    assert (command.status, cause in command.stderr) == (2, True)


def test_a_file_that_it_didnt_write_is_never_replaced(scenario):
    before = scenario.read_text()
    assert trimtab(*arguments(scenario, 1, out=scenario.name)).status == 2
    assert scenario.read_text() == before


def test_a_tuned_policy_that_was_edited_is_never_replaced(scenario, tmp_path):
    write_policy(out := tmp_path / "tuned.toml", Policy(), "study", 1, [scenario], "")
    check_writable(out)
    out.write_text(edited := out.read_text().replace("verify_steps = 8", "verify_steps = 4"))
    command = trimtab(*arguments(scenario, 1))
    assert (command.status, "has been edited" in command.stderr, out.read_text()) == (2, True, edited)
