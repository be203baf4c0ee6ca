import subprocess
import sys

import pytest

import trimtab as api
from tests.trimtab.commands import settings, trimtab


def test_help_imports_nothing_heavy():
    code = "import sys, trimtab.cli; print({'torch', 'ray', 'numpy', 'pydantic', 'rich'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
    assert "run" in trimtab("--help").stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (settings(train__lerning_rate=1), "unknown key train.lerning_rate (did you mean train.learning_rate?)"),
        (settings(train__batch_groups=1), "did you mean start.batch_groups?"),
        (settings(rollout__group_size=1), "rollout.group_size is 1, but it should be greater than or equal to 2"),
        (settings(data__path="nowhere.jsonl"), "nowhere.jsonl"),
        (settings(data__prompt_column="promt"), "no column 'promt' (did you mean 'prompt'?)"),
        (settings(start__trainers=4), "with 4 slots it must be from 1 to 3"),
        (settings(start__max_staleness=9), "above staleness_ceiling (8)"),
        (settings(model__name="./nowhere"), "not a folder with a config.json"),
        (settings(reward__function="broken.py:score"), "ModuleNotFoundError: No module named 'not_installed'"),
        (settings(reward__function="rewards.py:scor"), "no function 'scor'; it has score"),
        (["--policy=empty.toml"], "empty.toml is empty"),
        (["--policy=defualt"], "default"),
        (["--set=train.steps"], "KEY=VALUE"),
        (["--out=."], "already exists"),
    ],
)
def test_a_bad_job_exits_2_with_the_cause_before_torch_or_ray_is_imported(job, arguments, cause):
    (job.parent / "empty.toml").touch()
    (job.parent / "broken.py").write_text("import not_installed")
    command = trimtab("run", job, *arguments, cwd=job.parent, env={"PYTHONPROFILEIMPORTTIME": "1"}, cold=True)
    assert command.status == 2
    assert cause in command.stderr.partition("error: ")[2]
    assert "Traceback" not in command.stderr
    assert not {"torch", "ray"} & {line.rpartition("|")[2].strip() for line in command.stderr.splitlines()}
    assert not (job.parent / "runs").exists()


def test_a_dry_run_needs_no_weights(job):
    (job.parent / "model" / "model.safetensors").unlink()
    job.write_text(job.read_text() + "[monitor]\n")
    result = trimtab("run", job, "--dry-run", "--json").json
    assert (result["rows"], result["prompt_column"], result["answer_column"]) == (2000, "prompt", "answer")
    assert result["first_answer"] == str(sum(map(int, result["first_prompt"][:-1].split("+"))) % 10)


def test_init_never_overwrites(job):
    job.write_text("mine")
    command = trimtab("init", job.parent)
    assert (command.status, job.read_text()) == (2, "mine")
    assert "quickstart" in trimtab("init", job.parent / "other", "--example=nope").stderr


def test_the_python_api_raises_on_bad_input(job):
    with pytest.raises(api.InputError, match=r"did you mean train\.steps"):
        api.run(job, overrides={"train.step": 1})
