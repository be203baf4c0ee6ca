"""What the plug-in says of a job that it can't steer, on verl's real config and trainers, with no Ray."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.verl


@pytest.fixture
def started(capsys, monkeypatch):
    """Calls a trainer's `init`, without the part that starts workers. Returns the trainer and what was printed."""
    from hydra import compose, initialize_config_module
    from verl.trainer.ppo.v1 import get_trainer_cls

    def start(*overrides):
        usual = ["algorithm.adv_estimator=grpo", "A.rollout.name=vllm", "A.rollout.n=8", "A.actor.use_dynamic_bsz=True"]
        with initialize_config_module("verl.trainer.config", version_base=None):
            config = compose("ppo_trainer", [each.replace("A.", "actor_rollout_ref.") for each in (*usual, *overrides)])
        trainer = get_trainer_cls(config.trainer.v1.trainer_mode)(config)
        vars(trainer).update(global_steps=0, steps_per_epoch=5, total_training_steps=5)
        trainer._setup = trainer.on_init_end = lambda: None
        trainer.init()
        return trainer, capsys.readouterr().err

    return start


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def is_untouched(trainer):
    return "fit" not in vars(trainer) and trainer.config.data.gen_batch_size is None


def test_a_job_that_doesnt_ask_for_it_is_untouched(started):
    trainer, printed = started()
    assert is_untouched(trainer) and "Trimtab" not in printed


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("+trimtab.advise_onyl=true", "unknown key advise_onyl (did you mean advise_only?)"),
        ("+trimtab.policy=autopilto", "'autopilto' is neither a file nor one of the shipped"),
        ("+trimtab.max_learning_rate=1e-9", "max_learning_rate"),
    ],
)
def test_a_wrong_option_is_named_and_the_job_goes_on_untouched(started, override, cause):
    trainer, printed = started(override)
    assert is_untouched(trainer) and "Trimtab steers nothing, because" in printed and cause in printed


def test_another_version_of_verl_is_left_alone(started, monkeypatch):
    monkeypatch.setattr("verl.__version__", "0.10.0")
    trainer, printed = started("+trimtab.policy=default")
    assert is_untouched(trainer) and "those of verl 0.10.0 may differ" in printed


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        ("algorithm.adv_estimator=gae", "the batch, because the critic"),
        ("model_engine=megatron", "the rate, because it knows only verl's FSDP engines"),
        ("data.train_batch_size=3 A.actor.ppo_mini_batch_size=3", "make data.train_batch_size a multiple of 2"),
        ("trainer.v1.trainer_mode=colocate_async trainer.v1.sampler.max_off_policy_threshold=null", "staleness limit"),
    ],
)
def test_a_setting_that_it_cannot_steer_is_named(started, overrides, said):
    _, printed = started("+trimtab.policy=default", *overrides.split())
    assert said in printed and "Its records are in" in printed


def test_a_second_start_keeps_the_first_ones_records(started):
    assert [started("+trimtab.policy=default")[1].split("/")[-1] for _ in range(2)] == ["trimtab.\n", "trimtab-2.\n"]


def test_another_trainer_is_told_of(tmp_path):
    program = "from verl.utils.tracking import Tracking; Tracking('a', 'b', 'console', config={'trimtab': {}})"
    printed = subprocess.run([sys.executable, "-c", program], check=True, capture_output=True, text=True).stderr
    assert "Trimtab steers nothing, because it knows only the V1 trainers" in printed
