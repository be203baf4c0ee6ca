"""`trimtab import`, on settings that have the form of verl's and TRL's."""

import json
import pprint
from pathlib import Path

import pytest
import yaml

from tests.trimtab.commands import ROOT, Called
from trimtab.config.job import load_job
from trimtab.importing.command import import_job
from trimtab.importing.draft import UNKNOWN
from trimtab.live.launch import dry_run

QUICKSTART = ROOT / "examples/quickstart"
DAPO = {
    "A.model.path": str(QUICKSTART / "model"),
    "A.actor.ppo_mini_batch_size": 32,
    "A.actor.clip_ratio_high": 0.28,
    "A.actor.clip_ratio_c": 10.0,
    "A.actor.entropy_coeff": 0,
    "A.actor.optim.lr": 1e-6,
    "A.actor.optim.lr_warmup_steps": 10,
    "A.actor.fsdp_config.param_offload": True,
    "A.rollout.n": 16,
    "A.rollout.top_p": 1.0,
    "A.rollout.tensor_model_parallel_size": 2,
    "A.rollout.val_kwargs.temperature": 1.0,
    "A.rollout.val_kwargs.top_p": 0.7,
    "algorithm.adv_estimator": "grpo",
    "algorithm.filter_groups.enable": True,
    "data.train_files": str(QUICKSTART / "train.jsonl"),
    "data.val_files": [str(QUICKSTART / "train.jsonl")],
    "data.train_batch_size": 512,
    "data.max_prompt_length": 32,
    "data.max_response_length": 64,
    "reward.reward_kwargs.overlong_buffer_cfg": {"enable": True, "len": 16, "penalty_factor": 0.5},
    "reward.reward_manager.name": "dapo",
    "trainer.total_epochs": 2,
    "trainer.test_freq": 5,
    "trainer.experiment_name": 'it\'s {a} "name" that is long enough for pprint to wrap it over two lines ' * 2,
    "trainer.novelty": 3,
}
TRL = {
    "model_name_or_path": str(QUICKSTART / "model"),
    "dataset_name": str(QUICKSTART / "train.jsonl"),
    "max_completion_length": 64,
    "learning_rate": "2e-5",
    "per_device_train_batch_size": 4,
    "gradient_accumulation_steps": 2,
    "num_generations": 8,
    "reward_funcs": ["accuracy", "format", "tag_count"],
    "reward_weights": [2, 1, 0.5],
    "warmup_ratio": 0.1,
    "lr_scheduler_type": "cosine_with_min_lr",
    "lr_scheduler_kwargs": {"min_lr_rate": 0.1},
    "chat_template": "{% for m in messages %}{{ m.content }}{% endfor %}#",
    "push_to_hub": True,
}


def nested(settings):
    tree = {}
    for name, value in settings.items():
        *sections, key = name.replace("A.", "actor_rollout_ref.").split(".")
        inner = tree
        for section in sections:
            inner = inner.setdefault(section, {})
        inner[key] = value
    return tree


def saved(tmp_path, settings):
    (tmp_path / "given.yaml").write_text(yaml.safe_dump(nested(settings)))
    return tmp_path / "given.yaml"


def imported(tmp_path, settings, gpus=None, without=()):
    result = import_job(saved(tmp_path, settings), tmp_path / "job", gpus, without)
    return load_job(tmp_path / "job/job.toml"), result


def refusal(tmp_path, path, *options):
    command = Called("import", path, "--out", tmp_path / "job", *options)
    assert (command.status, (tmp_path / "job").exists()) == (2, False)
    return command.stderr


def test_a_dapo_config_becomes_a_job_that_passes_a_dry_run(tmp_path):
    job, result = imported(tmp_path, DAPO)
    train, algorithm = job.train, job.algorithm
    assert (job.start.batch_groups, train.minibatches, train.epochs, train.warmup_steps) == (512, 16, 2, 10)
    assert (algorithm.clip_high, algorithm.dual_clip, algorithm.equal_rewards) == (0.28, 10, "replace")
    assert (algorithm.overlong_tokens, algorithm.overlong_penalty, train.weight_decay) == (16, 0.5, 0.01)
    assert (job.eval.every_steps, job.eval.max_prompts, job.eval.top_p, job.start.max_staleness) == (5, 2000, 0.7, 0)
    assert {name.rpartition(".")[2] for name in result["left_out"]} == {
        *("param_offload", "experiment_name", "novelty")
    }
    assert result["left_out"]["trainer.novelty"] == UNKNOWN
    assert all(name in (tmp_path / "job/left-out.txt").read_text() for name in result["left_out"])
    assert dry_run(tmp_path / "job/job.toml", None, [])["layout"].startswith("4 CUDA slots of 2 devices, 4 training")


@pytest.mark.parametrize(("manager", "penalty"), [("dapo", 0.25), ("naive", None)])
def test_a_penalty_for_length_weighs_what_it_does_in_verl(tmp_path, manager, penalty):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "1+1=", "data_source": "math_dapo"}))
    changes = {"data.train_files": str(tmp_path / "rows.jsonl"), "reward.reward_manager.name": manager}
    assert imported(tmp_path, DAPO | changes)[0].algorithm.overlong_penalty == penalty


def test_what_the_engines_really_get_counts_and_log_lines_before_the_yaml_dont(tmp_path):
    path = saved(tmp_path, DAPO | {"A.rollout.response_length": 80, "A.actor.optim.override_optimizer_config.eps": 0.1})
    path.write_text("+ python3 -m verl a=b\nINFO 01-02 10:00:00 [x.py:1] Detected: cuda.\n" + path.read_text())
    job = load_job(Path(import_job(path, tmp_path / "job", None, ())["job"]))
    assert (job.rollout.max_tokens, job.train.adam_epsilon) == (80, 0.1)


def test_separate_samplers_keep_their_gpus_and_the_warm_up_counts_steps(tmp_path):
    separate = {"trainer.v1.trainer_mode": "separate_async", "A.rollout.nnodes": 2, "A.actor.optim.lr_warmup_steps": 40}
    job, _ = imported(tmp_path, DAPO | separate)
    assert (job.cluster.slots, job.start.trainers, job.start.max_staleness, job.cluster.address) == (12, 4, 1, "auto")
    assert job.train.warmup_steps == 3


def test_the_head_of_a_log_gives_the_same_job_as_the_yaml(tmp_path):
    imported(tmp_path, DAPO)
    lines = [f"\x1b[36m(TaskRunnerV1 pid=7)\x1b[0m {line}" for line in pprint.pformat(nested(DAPO)).splitlines()]
    lines[9:9] = ["(WorkerDict pid=8) {'another': 'process'}", "(TaskRunnerV1 pid=7) WARNING: something"]
    (tmp_path / "verl.log").write_text("\r\n".join(["Starting: [1, 2", *lines, "step:1 - a:1"]))
    import_job(tmp_path / "verl.log", tmp_path / "again", None, ())
    assert (tmp_path / "again/job.toml").read_text() == (tmp_path / "job/job.toml").read_text()
    (tmp_path / "verl.log").write_text("\n".join(lines[:-3]))
    assert "is cut off or damaged" in refusal(tmp_path / "cut", tmp_path / "verl.log")


@pytest.mark.parametrize(
    ("settings", "name", "value", "feature"),
    [
        (DAPO, "algorithm.adv_estimator", "gae", "a critic"),
        (DAPO, "actor_rollout_ref.actor.entropy_coeff", 0.001, "an entropy bonus"),
        (DAPO, "actor_rollout_ref.rollout.quantization", "fp8", "a quantized sampler"),
        (DAPO, "actor_rollout_ref.rollout.top_p", 0.9, "top-p sampling"),
        (DAPO, "actor_rollout_ref.actor.policy_loss.loss_mode", "sapo", "that loss"),
        (TRL, "scale_rewards", "batch", "scaled over the whole batch"),
        (TRL, "reward_funcs", ["accuracy", "cosine", "os; print(1).x"], "the reward cosine, os; print(1).x"),
        (TRL, "sync_ref_model", True, "a reference model that is refreshed"),
    ],
)
def test_a_change_of_the_algorithm_is_refused_by_name_until_the_user_agrees(tmp_path, settings, name, value, feature):
    message = refusal(tmp_path, saved(tmp_path, settings | {name: value}))
    assert feature in message and f"--without {name}" in message
    _, result = imported(tmp_path, settings | {name: value}, without=[name])
    assert feature in result["left_out"][name]


@pytest.mark.parametrize(
    ("row", "feature"), [({"images": ["a.png"]}, "images in"), ({"data_source": "taco"}, "'taco'")]
)
def test_a_feature_that_only_the_data_shows_is_refused(tmp_path, row, feature):
    (tmp_path / "rows.jsonl").write_text('{"prompt": "2+2="}\n' + json.dumps({"prompt": "1+1="} | row))
    assert feature in refusal(tmp_path, saved(tmp_path, DAPO | {"data.train_files": str(tmp_path / "rows.jsonl")}))


def test_an_open_r1_recipe_becomes_a_job_with_its_template_and_rewards(tmp_path):
    job, result = imported(tmp_path, TRL, gpus=4)
    train = job.train
    assert (job.start.batch_groups, train.learning_rate, train.epochs, train.warmup_ratio) == (4, 2e-5, 3, 0.1)
    assert (train.schedule, train.final_rate_share, list(result["left_out"])) == ("cosine", 0.1, ["push_to_hub"])
    assert dry_run(tmp_path / "job/job.toml", None, [])["rendered_prompt"].endswith("=#")
    responses = ["<think>\n1\n</think>\n<answer>\n\\boxed{6}\n</answer>", "<think>\n\\boxed{7}"]
    (tmp_path / "r.jsonl").write_text("".join(json.dumps({"row": 0, "response": each}) + "\n" for each in responses))
    assert Called("score", result["job"], tmp_path / "r.jsonl", "--json").json["scores"] == [3.5, 0.125]


def test_a_generation_that_serves_several_updates_is_one_step(tmp_path):
    several = {"steps_per_generation": 8, "num_iterations": 2, "max_steps": 80, "warmup_steps": 16, "save_steps": 0.5}
    job, _ = imported(tmp_path, TRL | several | {"reward_funcs": ["accuracy_reward", "my.own.score", "format"]}, 4)
    train = job.train
    assert (job.start.batch_groups, train.minibatches, train.reuse, train.max_groups) == (16, 4, 2, 160)
    assert (train.warmup_steps, train.keep_model_every_steps, train.epochs) == (2, 5, None)
    assert "from my.own import score as" in (tmp_path / "job/imported_rewards.py").read_text()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("a: [1", "neither a YAML file"),
        ("epochs: 3", "neither verl's actor_rollout_ref nor TRL's"),
        ("model_name_or_path: [a]", "model_name_or_path is ['a'], but input should be a valid string"),
        ("model_name_or_path: ${base}", "--cfg job --resolve"),
        ("a: &a [*a]", "nested"),
        ("a0: &a0 1\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12)), "more than 20,000"),
    ],
    ids=range(7),
)
def test_bad_input_gets_its_cause(tmp_path, text, message):
    (tmp_path / "given.yaml").write_text(text)
    assert message in refusal(tmp_path, tmp_path / "given.yaml")


def test_nothing_is_overwritten(tmp_path):
    imported(tmp_path, TRL)
    (tmp_path / "job/job.toml").write_text("edited")
    assert "already has job.toml" in Called("import", tmp_path / "given.yaml", "--out", tmp_path / "job").stderr
    assert (tmp_path / "job/job.toml").read_text() == "edited"


@pytest.mark.parametrize("saved_as", [dict, json.dumps], ids=["a table", "a text of JSON"])
def test_a_templates_arguments_keep_their_inner_tables(tmp_path, saved_as):
    arguments = {"enable_thinking": False, "style": {"effort": "low"}}
    job, _ = imported(tmp_path, TRL | {"chat_template_kwargs": saved_as(arguments)}, gpus=8)
    assert job.data.chat_template_kwargs == arguments
