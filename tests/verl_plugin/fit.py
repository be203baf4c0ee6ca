"""Runs verl on the quickstart's task, under a private Ray: `python fit.py FOLDER [OVERRIDE]...`.

`FOLDER/log.jsonl` gets verl's metrics of each step, with the prompts that it trained on and the rates that it used.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

import pandas as pd
import psutil

from trimtab.cluster.ray_cluster import private_cluster

HERE = Path(__file__).parent
QUICKSTART = HERE.parents[1] / "examples/quickstart"
ROWS = 96
SETTINGS = f"""
    algorithm.adv_estimator=grpo
    data.train_batch_size=8 data.max_prompt_length=16 data.max_response_length=4 data.dataloader_num_workers=0
    data.shuffle=False
    A.model.path={QUICKSTART}/model A.model.use_remove_padding=False A.model.enable_gradient_checkpointing=False
    +A.model.override_config.attn_implementation=sdpa
    A.actor.strategy=fsdp2 A.actor.ppo_mini_batch_size=8 A.actor.use_dynamic_bsz=True A.actor.optim.lr=1e-4
    A.actor.use_torch_compile=False A.actor.fsdp_config.use_torch_compile=False
    +A.actor.fsdp_config.mixed_precision.param_dtype=fp32
    A.rollout.name=cpu A.rollout.n=4 A.rollout.tensor_model_parallel_size=1 A.rollout.agent.num_workers=1
    reward.num_workers=1 reward.custom_reward_function.path={HERE}/reward.py
    transfer_queue.backend.SimpleStorage.num_data_storage_units=1
    trainer.device=cpu trainer.n_gpus_per_node=1 trainer.logger=[console] trainer.val_before_train=False
"""


def write_data(folder):
    lines = [json.loads(line) for line in (QUICKSTART / "train.jsonl").read_text().splitlines()]
    rows = [
        {
            "data_source": "quickstart",
            "prompt": [{"role": "user", "content": line["prompt"]}],
            "reward_model": {"ground_truth": line["answer"]},
            "extra_info": {"index": index},
        }
        for index, line in enumerate(lines[:ROWS])
    ]
    pd.DataFrame(rows).to_parquet(folder / "train.parquet")
    pd.DataFrame(rows[-8:]).to_parquet(folder / "test.parquet")
    return [f"data.train_files={folder}/train.parquet", f"data.val_files={folder}/test.parquet"]


def rates_since_last_asked(process):
    """The rates that the optimizer itself stepped with."""
    (actor,) = (role.actor for role in process.worker_dict.values() if role.actor)
    if not hasattr(actor, "rates"):
        optimizer = actor.engine.optimizer
        optimizer.register_step_pre_hook(lambda *_: actor.rates.append(optimizer.param_groups[0]["lr"]))
    rates, actor.rates = getattr(actor, "rates", []), []
    return rates


def listening():
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    ours = {process.pid for process in processes}
    return sorted({each.laddr.ip for each in psutil.net_connections() if each.pid in ours and each.status == "LISTEN"})


def break_the_signals(step):
    from trimtab.integrations.verl import steering

    usual = steering.step_signals
    steering.step_signals = lambda *given: 1 / 0 if given[2]["training/global_step"] == step else usual(*given)


def watch(log):
    """Record each step, by what verl did and not by what Trimtab says."""
    import ray
    import transfer_queue
    import wrapt
    from verl.trainer.ppo.v1 import trainer_base

    def rates(trainer):
        return ray.get(trainer.actor_rollout_wg.workers[-1].__ray_call__.remote(rates_since_last_asked))

    def before_fit(method, trainer, arguments, named):
        trainer.replay_buffer.poll_interval = 0.05
        rates(trainer)
        return method(*arguments, **named)

    def with_metrics(method, trainer, arguments, named):
        method(*arguments, **named)
        batch, metrics, _ = arguments
        rows = transfer_queue.kv_batch_get(keys=batch.keys, partition_id="train", select_fields=["extra_info"])
        metrics["prompts"] = sorted({each["index"] for each in rows["extra_info"]})
        metrics["rates"] = rates(trainer)
        metrics["order"] = trainer.order
        metrics["threshold"] = trainer.replay_buffer.max_off_policy_threshold
        metrics["listening"] = listening()
        metrics["outstanding"] = trainer_base._count_tq_prompt_groups()

    def with_order(method, trainer, arguments, named):
        trainer.order = [key.split("_")[0] for key in arguments[0].keys]
        return method(*arguments, **named)

    def logged(method, _, arguments, named):
        print(json.dumps(named["data"], default=float), file=log, flush=True)
        return method(*arguments, **named)

    wrapt.wrap_function_wrapper(trainer_base, "PPOTrainer.fit", before_fit)
    wrapt.wrap_function_wrapper(trainer_base, "PPOTrainer._compute_metrics", with_metrics)
    wrapt.wrap_function_wrapper(trainer_base, "PPOTrainer._update_actor", with_order)
    wrapt.wrap_function_wrapper(trainer_base, "Tracking.log", logged)


def main(folder, *overrides):
    folder = Path(folder)
    folder.mkdir(exist_ok=True)
    own = ["A.model.custom_chat_template='{% for m in messages %}{{ m.content }}{% endfor %}'"]
    own += [*write_data(folder), f"trainer.default_local_dir={folder}/checkpoints"]
    given = [each.replace("A.", "actor_rollout_ref.") for each in (*SETTINGS.split(), *own, *overrides)]
    with tempfile.TemporaryDirectory() as scratch, (folder / "log.jsonl").open("a") as log:
        os.environ.update(
            VERL_ON_CPU_SCRATCH=scratch,
            VERL_USE_EXTERNAL_MODULES="verl_on_cpu",
            VERL_ENGINE_DEVICE="cuda",
            TRANSFER_QUEUE_ENABLE="1",
            TORCHDYNAMO_DISABLE="1",
            HF_HUB_OFFLINE="1",
            TQ_NUM_THREADS="1",
            PYTHONPATH=os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")])),
        )
        with private_cluster(cpus=32, gpus=3):
            from hydra import compose, initialize_config_module
            from verl.trainer.main_ppo import TaskRunnerV1

            with initialize_config_module("verl.trainer.config", version_base=None):
                config = compose("ppo_trainer", given)
            watch(log)
            if step := config.get("break_at"):
                break_the_signals(step)
            TaskRunnerV1.__ray_actor_class__().run(config)  # in this process, so that its output can be read


if __name__ == "__main__":
    main(*sys.argv[1:])
