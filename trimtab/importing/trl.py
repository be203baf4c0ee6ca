"""Translates the YAML of a GRPO script, such as `trl grpo` or open-r1's. An unset key has TRL 1.20's default."""

import math
import re
from pathlib import Path
from typing import Any

from trimtab.errors import InputError
from trimtab.importing import think_rewards
from trimtab.importing.draft import Draft, local_or_named

USUAL_GPUS = 8
OFF = (False,)
TRL_REWARDS = ("accuracy_reward", "reasoning_accuracy_reward", "think_format_reward")
SOFT_OVERLONG = "get_soft_overlong_punishment"
OPEN_R1_REWARDS = {"accuracy": "math", "format": "think_rewards.py:format", "tag_count": "think_rewards.py:tag_count"}
"""open-r1's package needs a TRL that is too old to install beside Trimtab, so these get functions of ours."""
IMPORT_PATH = re.compile(r"([A-Za-z_]\w*(?:\.[A-Za-z_]\w*)*)\.([A-Za-z_]\w*)")

LACKING: dict[str, tuple[str, tuple[Any, ...]]] = {
    "top_p": ("top-p sampling", (1,)),
    "top_k": ("top-k sampling", (0, -1)),
    "min_p": ("min-p sampling", (0,)),
    "repetition_penalty": ("a repetition penalty", (1,)),
    "vllm_structured_outputs_regex": ("constrained sampling", ()),
    "vllm_guided_decoding_regex": ("constrained sampling", ()),
    "sync_ref_model": ("a reference model that is refreshed", OFF),
    "top_entropy_quantile": ("a mask on tokens of low entropy", (1,)),
    "entropy_coef": ("an entropy bonus", (0,)),
    "use_adaptive_entropy": ("an entropy bonus", OFF),
    "off_policy_mask_threshold": ("a mask on off-policy sequences", ()),
    "router_aux_loss_coef": ("a loss on the experts' balance", (0,)),
    "multi_objective_aggregation": ("rewards that are normalized one by one", ("sum_then_normalize",)),
    "reward_model_name_or_path": ("a reward model", ()),
    "dataset_mixture.datasets": ("open-r1's dataset mixtures", ()),
    "datasets": ("TRL's dataset mixtures; list them in [[data.mix]]", ()),
    "optim": ("optimizers other than AdamW", ("adamw_torch", "adamw_torch_fused")),
    **dict.fromkeys(("load_in_4bit", "load_in_8bit"), ("a quantized model", OFF)),
}
LORA_LACKING: dict[str, tuple[str, tuple[Any, ...]]] = {
    "lora_modules_to_save": ("whole layers trained beside an adapter", ()),
    "use_rslora": ("rank-stabilized LoRA", OFF),
    "use_dora": ("DoRA", OFF),
}
REASONS = {
    "It is about logging; see [monitor]": "log_* logging_* report_to wandb_* run_name *_to_print disable_tqdm",
    "Trimtab uploads nothing; see `trimtab export`": "hub_* push_to_hub *_hub_revision callbacks benchmarks",
    "Trimtab keeps its own checkpoints, in the run folder": "output_dir overwrite_output_dir save_* resume_from_*",
    "Trimtab trains without dropout": "*dropout",
    "Trimtab runs no code that comes with a model": "trust_remote_code",
    "It is for a reward or an evaluation that the job doesn't have": "code_* cosine_* repetition_* *eval* *_test_split",
    "It tunes TRL's engines or processes, and Trimtab sets up its own": (
        "use_vllm vllm_* bf16 fp16 tf32 *dtype attn_implementation *_checkpointing* use_liger_* ds3_* deepspeed fsdp* "
        "ddp_* dataloader_* dataset_num_proc remove_unused_columns torch_compile* use_transformers_* use_cpu do_train"
    ),
}


def translate(draft: Draft, gpus: int | None) -> None:
    draft.refuse_unless(LACKING)
    for key in draft.below("generation_kwargs"):
        draft.refuse(f"generation_kwargs.{key}", "other arguments of sampling")
    if not gpus:
        draft.notes.append(f"TRL's batch grows with its processes, which are taken to be {USUAL_GPUS}; give --gpus.")
    for part in (_model, _data, _rewards, _algorithm):
        part(draft)
    updates_a_step = _batches(draft, gpus or USUAL_GPUS)
    _optimizer(draft, updates_a_step)
    _intervals(draft, updates_a_step)
    _layout(draft, gpus or USUAL_GPUS)
    draft.leave_out_the_rest(REASONS)


def _model(draft: Draft) -> None:
    draft.put_model(draft.get(str, "model_name_or_path"), "model_name_or_path", draft.get(str, "chat_template"))
    draft.put("model", revision=draft.get(str, "model_revision"))
    if draft.get(bool, "use_peft"):
        draft.refuse_unless(LORA_LACKING)
        if draft.texts("lora_target_modules") != ["all-linear"]:
            draft.refuse("lora_target_modules", "LoRA on only some linear layers")
        alpha = draft.get(float, "lora_alpha", default=32)
        draft.put("model", lora_rank=draft.count("lora_r", default=16), lora_alpha=alpha)


def _data(draft: Draft) -> None:
    name = draft.get(str, "dataset_name")
    if not name:
        raise InputError("dataset_name is not set, so there are no prompts")
    draft.put(
        "data",
        path=local_or_named(name),
        subset=draft.get(str, "dataset_config"),
        split=draft.get(str, "dataset_train_split"),
        prompt_column=draft.get(str, "dataset_prompt_column", default="prompt"),
        system_prompt=draft.get(str, "system_prompt"),
        max_prompt_tokens=draft.get(int, "max_prompt_length"),
        shuffle=draft.get(bool, "shuffle_dataset"),
        chat_template_kwargs=draft.table("chat_template_kwargs"),
    )
    draft.notes.append("A prompt longer than data.max_prompt_tokens is skipped. `--dry-run` counts them.")
    if not draft.get(int, "max_completion_length"):
        draft.notes.append("max_completion_length has no value, so rollout.max_tokens is TRL's default of 512.")
    draft.put(
        "rollout",
        group_size=draft.count("num_generations", default=8),
        max_tokens=draft.get(int, "max_completion_length", default=512),
        temperature=draft.get(float, "temperature"),
    )


def _rewards(draft: Draft) -> None:
    names = draft.texts("reward_funcs")
    weights = draft.get(list[float], "reward_weights")
    if weights and len(weights) != len(names):
        raise InputError(f"there are {len(names)} reward_funcs, but {len(weights)} reward_weights")
    functions = {name: function for name in names if (function := _reward(draft, name))}
    if unknown := [name for name in names if name not in functions]:
        draft.refuse("reward_funcs", f"the reward {', '.join(unknown):.200}; give an import path for each")
    elif not names:
        draft.refuse("reward_funcs", "a way to find rewards that only the script names; list their import paths")
    if functions:
        draft.put("reward", functions={name.replace(".", "_"): function for name, function in functions.items()})
    else:
        draft.notes.append("None of the rewards is left, so the job has Trimtab's `math`; set reward.function.")
    if functions and weights:
        pairs = zip(names, weights, strict=True)
        draft.put("reward", weights={name.replace(".", "_"): weight for name, weight in pairs if name in functions})


def _reward(draft: Draft, name: str) -> str | None:
    """Returns the job's name for a reward, and adds the file that has it."""
    if name == "accuracy":
        draft.notes.append("The reward accuracy is Trimtab's `math`. `--dry-run` shows the column of answers it reads.")
    elif name in OPEN_R1_REWARDS:
        draft.files["think_rewards.py"] = Path(think_rewards.__file__).read_text()
    elif name == SOFT_OVERLONG:
        draft.files["overlong.py"] = f"from trl.rewards import {name}\n\nscore = {name}(1280, 256)\n"
        draft.notes.append(f"The reward {name} has the lengths that `trl grpo` gives it, and needs TRL installed.")
        return "overlong.py:score"
    elif path := IMPORT_PATH.fullmatch(f"trl.rewards.{name}" if name in TRL_REWARDS else name):
        module, function = path.groups()
        alias = path[0].replace(".", "_")
        line = f"from {module} import {function} as {alias}\n"
        draft.files["imported_rewards.py"] = draft.files.get("imported_rewards.py", "") + line
        draft.notes.append(f"The reward {name} is imported from {module}, which must be installed or beside the job.")
        return f"imported_rewards.py:{alias}"
    return OPEN_R1_REWARDS.get(name)


def _algorithm(draft: Draft) -> None:
    losses = {"dapo": "tokens", "bnpo": "tokens", "grpo": "sequences", "dr_grpo": "max_tokens", "cispo": "tokens"}
    aggregation = draft.choose("loss_type", losses, "dapo", "that loss")
    scalings = {"group": "standardized", True: "standardized", "none": "centered", False: "centered"}
    levels = {"token": "token", "sequence": "sequence_mean"}
    low = draft.get(float, "epsilon", default=0.2)
    high = draft.get(float, "epsilon_high", default=low)
    is_cispo = draft.get(str, "loss_type") == "cispo"
    if is_cispo and high < 1:
        raise InputError(f"with cispo, epsilon_high is the highest ratio, so it should be 1 or more and not {high:g}")
    draft.put(
        "algorithm",
        advantage=draft.choose("scale_rewards", scalings, "group", "advantages scaled over the whole batch"),
        loss="cispo" if is_cispo else "clip",
        ratio=draft.choose("importance_sampling_level", levels, "token", "that level of importance weights"),
        clip_low=1.0 if is_cispo else low,
        clip_high=high - 1 if is_cispo else high,
        dual_clip=None if is_cispo else draft.get(float, "delta"),
        aggregation=aggregation,
        overlong="mask" if draft.get(bool, "mask_truncated_completions") else None,
        kl_coef=draft.get(float, "beta"),
        kl_weighted=draft.get(bool, "use_bias_correction_kl"),
    )
    draft.notes.append(
        "The loss clips the ratio to the sampler's probabilities. TRL recomputes them in the trainer, and corrects "
        "for vLLM's with a weight of its own."
    )
    if draft.get(float, "beta") is None or draft.get(str, "loss_type") is None:
        draft.notes.append('Unless set, beta is 0 and loss_type is "dapo". An older TRL had other defaults.')


def _batches(draft: Draft, gpus: int) -> int:
    """A step here is one generation, or one update if that takes several. Returns TRL's steps in one of ours."""
    micro_batch = gpus * draft.count("per_device_train_batch_size", default=8)
    accumulation = draft.count("gradient_accumulation_steps", default=1)
    update = micro_batch * accumulation
    generation = draft.count(
        "generation_batch_size", default=micro_batch * draft.count("steps_per_generation", default=accumulation)
    )
    responses = max(update, generation)
    group_size = draft.job["rollout"]["group_size"]
    if responses % group_size or responses % update:
        raise InputError(
            f"on {gpus} GPUs an update has {update} responses and a generation {generation}, which don't divide into "
            f"whole updates and groups of {group_size}; check --gpus"
        )
    minibatches = responses // update
    reuse = draft.count("num_iterations", default=1)
    batch = responses // group_size
    draft.put("start", batch_groups=batch, max_staleness=0)
    draft.put("train", minibatches=minibatches, reuse=reuse, seed=draft.get(int, "seed", default=42))
    if (steps := draft.get(int, "max_steps", default=-1)) > 0:
        draft.get(float, "num_train_epochs")
        draft.put("train", max_groups=math.ceil(steps / (minibatches * reuse)) * batch)
    else:
        draft.put("train", epochs=draft.get(float, "num_train_epochs", default=3))
    return minibatches * reuse


def _optimizer(draft: Draft, updates_a_step: int) -> None:
    rate = draft.get(float, "learning_rate", default=1e-6)
    kinds = {"linear": "linear", "cosine": "cosine", "cosine_with_min_lr": "cosine"}
    kinds |= {"constant": "constant", "constant_with_warmup": "constant"}
    draft.put(
        "train",
        learning_rate=rate,
        schedule=draft.choose("lr_scheduler_type", kinds, "linear", "that schedule"),
        weight_decay=draft.get(float, "weight_decay"),
        adam_betas=[draft.get(float, "adam_beta1", default=0.9), draft.get(float, "adam_beta2", default=0.999)],
        adam_epsilon=draft.get(float, "adam_epsilon"),
        max_grad_norm=draft.get(float, "max_grad_norm"),
    )
    lowest = draft.get(float, "lr_scheduler_kwargs.min_lr")
    share = draft.get(float, "lr_scheduler_kwargs.min_lr_rate", default=lowest and rate and lowest / rate)
    draft.put("train", final_rate_share=share)
    warmup = draft.get(float, "warmup_steps")
    ratio = draft.get(float, "warmup_ratio")
    if draft.get(str, "lr_scheduler_type") == "constant":  # that scheduler ignores a warm-up
        return
    if warmup and warmup >= 1:
        draft.put("train", warmup_steps=math.ceil(warmup / updates_a_step))
    else:  # transformers 5 takes a warmup_steps below 1 as the ratio
        draft.put("train", warmup_ratio=warmup or ratio or None)


def _intervals(draft: Draft, updates_a_step: int) -> None:
    def every(kind: str, strategy: str) -> int | None:
        chosen = draft.get(object, f"{kind}_strategy", default=strategy)
        interval = draft.get(float, f"{kind}_steps") if chosen == "steps" else None
        if interval and interval < 1:  # it is a share of all the steps
            interval *= draft.get(int, "max_steps", default=-1)
        if chosen == "epoch" or (interval and interval < 0):
            draft.notes.append(f"The {kind} interval depends on the data's size, so the job has Trimtab's default.")
        return math.ceil(interval / updates_a_step) if interval and interval > 0 else None

    draft.put("train", keep_model_every_steps=every("save", "steps"))
    if draft.get(object, "eval_strategy") in ("steps", "epoch"):
        source = {key: draft.job["data"].get(key) for key in ("path", "subset")}
        draft.put("eval", **source, split=draft.get(str, "dataset_test_split", default="test"))
        draft.put("eval", every_steps=every("eval", "no"), samples=draft.get(int, "num_generations_eval"))
        draft.notes.append("Each evaluation scores a fixed sample of eval.max_prompts prompts, and not all of them.")


def _layout(draft: Draft, gpus: int) -> None:
    has_server = draft.get(bool, "use_vllm") and draft.get(str, "vllm_mode") == "server"
    width = 1 if has_server else draft.count("vllm_tensor_parallel_size", default=1)
    draft.put_layout(gpus, 1 if has_server else 0, width)
    if has_server:
        draft.notes.append("The vLLM server is taken to have one GPU; if it has more, raise cluster.slots.")
