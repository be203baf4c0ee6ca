"""`plan` counts a job's keys, and proposes only what `--dry-run` accepts."""

import json
import re
from typing import get_args

import pytest

from controller.knobs import Knobs
from tests.trimtab.simulation.test_commands import QWEN3_8B
from trimtab.cli import results
from trimtab.config.job import Job, load_job
from trimtab.config.shipped import write_example
from trimtab.data.model_files import read_model_info
from trimtab.errors import InputError
from trimtab.live.launch import dry_run
from trimtab.simulation import commands
from trimtab.simulation.planning import job_scenario
from trimtab.simulation.planning.cluster_size import own_option
from trimtab.simulation.planning.job_keys import COUNTED, IRRELEVANT, UNPREDICTED
from trimtab.simulation.planning.job_scenario import Given, scenarios_of_job

BASE = [
    *("cluster.gpu=H100", "cluster.slots=16", "cluster.device=cuda", "model.dtype=bfloat16", "rollout.engine=auto"),
    *("rollout.max_tokens=2048", "start.trainers=8", "start.batch_groups=64", "train.max_groups=6400"),
]
EVAL = "eval.path=train.jsonl"


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """The quickstart, with the shape of Qwen3-8B."""
    folder = tmp_path_factory.mktemp("plan") / "job"
    write_example("quickstart", folder)
    config = json.loads((folder / "model/config.json").read_text())
    config |= QWEN3_8B | {"head_dim": 128, "max_position_embeddings": 40960}
    (folder / "model/config.json").write_text(json.dumps(config))
    return folder / "job.toml"


@pytest.fixture(scope="module")
def predicted(job):
    """What is predicted for the job's own settings. The model's files are read only once."""
    model = read_model_info(str(job.parent / "model"))

    def predict(*keys):
        notes = []
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(job_scenario, "model_of", lambda _: model)
            scenario = scenarios_of_job(load_job(job, [*BASE, *keys]), Given(), notes)[1]
        memory = scenario.memory_use(8)
        return own_option(scenario) | {
            "min_trainers": memory["min_trainers"],
            "trainer_bytes": sum(memory["trainer"].values()),
            "kv_tokens": scenario.profile.kv_capacity_tokens,
            "widths": len(scenario.widths()),
            "notes": " ".join(notes),
        }

    return predict


def test_every_key_of_a_job_is_counted_or_declared_not_to_be():
    keys = []
    for name, field in Job.model_fields.items():
        if name not in ("format_version", "environment"):
            section = (get_args(field.annotation) or [field.annotation])[0]
            keys += [f"{name}.{key}" for key in section.model_fields]
    listed = [*COUNTED, *UNPREDICTED, *IRRELEVANT]
    assert [key for key in keys if listed.count(key) != 1] == [], (
        "list each key once in simulation/planning/job_keys.py"
    )


@pytest.mark.parametrize(
    ("given", "key", "rises", "falls"),
    [
        (["start.trainers=4"], "algorithm.kl_coef=0.01", ["hours", "trainer_bytes"], []),
        ([], "algorithm.equal_rewards=replace", ["step_s"], ["steps"]),
        ([], "train.reuse=3", ["step_s"], []),
        (["start.trainers=4"], "train.minibatches=32", ["step_s"], []),
        ([], "algorithm.preset=dapo", ["step_s"], []),
        (["start.concurrency=256"], "rollout.gpu_memory_share=0.3", ["hours"], ["kv_tokens"]),
        ([], "rollout.engine=torch", [], ["widths"]),
        ([], "train.micro_batch_tokens=65536", ["trainer_bytes", "min_trainers"], []),
        (["start.trainers=7"], "train.activation_checkpointing=false", ["trainer_bytes"], ["hours"]),
        ([], "train.offload=false", ["min_trainers"], []),
        ([], "model.dtype=float32", ["trainer_bytes"], ["kv_tokens"]),
        ([], "model.lora_rank=16", [], ["min_trainers"]),
        ([], "data.max_prompt_tokens=32000", ["trainer_bytes"], []),
        (["start.batch_groups=512", "rollout.max_tokens=64"], "reward.workers=1", ["hours"], []),
        ([], EVAL, ["hours"], []),
        ([EVAL], "eval.every_steps=2", ["hours"], []),
        ([EVAL], "eval.samples=64", ["hours"], []),
        ([EVAL, "eval.samples=64"], "eval.max_prompts=8", [], ["hours"]),
        ([EVAL], "eval.overlap=true", [], ["hours"]),
    ],
)
def test_a_key_moves_the_prediction_the_right_way(predicted, given, key, rises, falls):
    before, after = predicted(*given), predicted(*given, key)
    assert key.partition("=")[0] in COUNTED
    assert [figure for figure in rises if after[figure] <= before[figure]] == []
    assert [figure for figure in falls if after[figure] >= before[figure]] == []


def test_the_job_ends_after_its_own_steps_whatever_is_added_to_them(predicted):
    keys = "train.steps=7", EVAL, "eval.samples=64", "algorithm.equal_rewards=replace"
    assert predicted(*keys)["steps"] == 7


def test_a_key_that_only_a_run_can_price_is_named(predicted):
    assert "train.compile" not in predicted()["notes"]
    notes = predicted("train.compile=true", "algorithm.preset=gspo")["notes"]
    assert "train.compile" in notes and "algorithm.loss" in notes


def test_a_dry_run_accepts_every_layout_of_a_plan_and_agrees_on_its_memory(job):
    keys = [*BASE, "algorithm.kl_coef=0.01", "train.micro_batch_tokens=32768", "rollout.gpu_memory_share=0.2"]
    result = commands.plan(job, keys)
    options = [result[name] for name in ("yours", "best", "fastest", "cheapest")] + result["sizes"] + result["widths"]
    unsplit = job.with_name("unsplit.toml")
    unsplit.write_text(job.read_text().replace("trainers = 1\n", ""))
    memories = {}
    for gpus, width, trainers in {(each["gpus"], each["gpus_per_slot"], each["trainers"]) for each in options}:
        layout = [f"cluster.slots={gpus // width}", f"cluster.gpus_per_slot={width}"]
        layout += [f"start.trainers={trainers}"] if trainers < gpus // width else []
        others = [key for key in keys if not key.startswith("start.trainers")]
        memories[gpus, width, trainers] = dry_run(unsplit, None, [*others, *layout])["memory"]
    best = result["best"]
    assert memories[best["gpus"], best["gpus_per_slot"], best["trainers"]] == result["memory"]


def test_a_job_that_fits_nowhere_is_refused_with_the_dry_runs_remedies(job):
    with pytest.raises(InputError, match=r"doesn't fit on 2 GPUs: the trainer needs .* model\.lora_rank = 16"):
        commands.plan(job, BASE, gpus=2)


def test_the_job_that_a_plan_writes_is_accepted_elsewhere_and_is_its_own_best(job, tmp_path):
    out = tmp_path / "elsewhere/planned.toml"
    first = commands.plan(job, BASE, gpus=32, out=out)
    assert dry_run(out, None, [])["memory"] == first["memory"]
    assert load_job(out).train.learning_rate <= load_job(job).train.learning_rate
    assert "micro_batch_tokens" not in out.read_text()
    again = commands.plan(out, [])
    assert [again["yours"][knob] for knob in Knobs._fields] == [first["best"][knob] for knob in Knobs._fields]
    assert 0.98 < again["yours"]["hours"] / first["best"]["hours"] < 1.2, "it has a few more steps for its lower rate"
    assert commands.plan(job, [*BASE, "train.steps=20"])["best"]["batch_groups"] <= 64, "a short run keeps its steps"
    with pytest.raises(InputError, match="already exists"):
        commands.plan(job, BASE, out=out)

    short, long, strict, loose = first["what_if"]
    assert short["hours"] < first["best"]["hours"] < long["hours"]
    assert (strict["max_staleness"] <= 2, strict["hours"] > loose["hours"]) == (True, True)
    table = [
        line for line in results.plan(first).splitlines() if len(re.findall(r" \d+ ", line)) > 5 and line[0] == " "
    ]
    assert len(table) > 10 and all(line.strip()[0].isalpha() for line in table)
