"""Translates verl's config. One of verl's steps stays one step, so its intervals keep their numbers."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from trimtab.data.size_limits import PROMPT_DATA
from trimtab.data.tables import stream_rows
from trimtab.errors import InputError
from trimtab.importing.draft import Draft, absolute
from trimtab.integrations.verl.job import MODES

MODEL, ACTOR, ROLLOUT = (f"actor_rollout_ref.{part}" for part in ("model", "actor", "rollout"))
OPTIM = f"{ACTOR}.optim"
CORRECTION = "algorithm.rollout_correction"
THRESHOLD = f"{CORRECTION}.rollout_is_threshold"
OVERLONG = ("reward.reward_kwargs.overlong_buffer_cfg", "reward_model.reward_kwargs.overlong_buffer_cfg")
MATH_SOURCES = re.compile(r"gsm8k|math|aime|numina", re.IGNORECASE)
SIGNED_SOURCES = re.compile(r"math|math_dapo(_reasoning)?|aime.*")
"""verl scores a wrong answer from these as -1."""
MEDIA = ("image", "video", "audio")
MANAGER = ("reward.reward_manager.name", "reward_model.reward_manager")
OFF = (False,)
REWARD_MANAGERS = ("naive", "dapo", "prime", "rate_limited", "remote")

LACKING: dict[str, tuple[str, tuple[Any, ...]]] = {
    "critic.enable": ("a critic", OFF),
    "algorithm.use_kl_in_reward": ("a KL penalty in the reward", OFF),
    "algorithm.use_pf_ppo": ("resampling by reward (PF-PPO)", OFF),
    f"{CORRECTION}.rollout_rs": ("rejection of samples by their importance weights", ()),
    f"{CORRECTION}.rollout_is": ("importance weights of whole sequences", ("token",)),
    f"{CORRECTION}.rollout_is_batch_normalize": ("importance weights that are normalized over the batch", OFF),
    f"{CORRECTION}.loss_type": ("that loss of the rollout correction", ("ppo_clip",)),
    f"{ACTOR}.entropy_coeff": ("an entropy bonus", (0,)),
    f"{ACTOR}.loss_scale_factor": ("a loss_scale_factor", ()),
    f"{ACTOR}.qat.enable": ("quantization-aware training", OFF),
    f"{OPTIM}.optimizer": ("optimizers other than AdamW", ("AdamW", "adam", "adamw")),
    f"{OPTIM}.num_cycles": ("a cosine schedule of several cycles", (0.5,)),
    f"{OPTIM}.lr_decay_ratio": ("a decay that ends before the run does", (1,)),
    f"{OPTIM}.lr_decay_steps": ("a decay that ends before the run does", ()),
    f"{MODEL}.tokenizer_path": ("a tokenizer from another folder", ()),
    f"{MODEL}.hf_config_path": ("a model config from another folder", ()),
    f"{MODEL}.mtp.enable_train": ("training of multi-token prediction", OFF),
    f"{ROLLOUT}.quantization": ("a quantized sampler", ()),
    f"{ROLLOUT}.top_p": ("top-p sampling", (1,)),
    f"{ROLLOUT}.top_k": ("top-k sampling", (-1, 0)),
    f"{ROLLOUT}.do_sample": ("greedy training rollouts", (True,)),
    f"{ROLLOUT}.ignore_eos": ("sampling past the end of a response", OFF),
    f"{ROLLOUT}.multi_turn.enable": ("verl's tools and multi-turn loop", OFF),
    f"{ROLLOUT}.agent.default_agent_loop": ("verl's agent loops", ("single_turn_agent",)),
    f"{ROLLOUT}.agent.agent_loop_config_path": ("verl's agent loops", ()),
    f"{ROLLOUT}.agent.agent_loop_manager_class": ("verl's agent loops", ()),
    f"{ROLLOUT}.enable_rollout_routing_replay": ("replay of the experts' routing", OFF),
    "data.custom_cls.path": ("a dataset class of your own", ()),
    "data.sampler.class_path": ("a curriculum sampler of your own", ()),
    "data.train_max_samples": ("a cap on the training rows", (-1,)),
    "distillation.enabled": ("distillation", OFF),
    "trainer.v1.sampler.custom_sampler.path": ("a batch sampler of your own", ()),
    "trainer.val_only": ("a job that only validates", OFF),
    "reward.reward_manager.source": ("a reward manager of your own", ("register",)),
    **dict.fromkeys(MANAGER, ("that reward manager", REWARD_MANAGERS)),
    **dict.fromkeys(("reward.reward_model.enable", "reward_model.enable"), ("a reward model", OFF)),
    **dict.fromkeys(("reward.sandbox_fusion.url", "sandbox_fusion.url"), ("the Sandbox Fusion reward", ())),
}
REASONS = {
    "It belongs to a feature that this job has turned off": (
        "critic.* distillation.* *reward_model.* *sandbox_fusion.* skip.* *.qat* *.mtp.* *.multi_turn.* *.lora.* "
        "*.disaggregation.* *router_replay.* *.policy_loss.* *.tau_* algorithm.kl_* algorithm.pf_ppo.* algorithm.gamma "
        f"algorithm.lam {CORRECTION}.* *.kl_loss_* *overlong_buffer* *.max_resp_len *.lora_alpha *_modules "
        "*.freeze_* data.image_* data.video_* data.audio_* data.mm_* trainer.critic_warmup reward.reward_manager.* "
        f"{ROLLOUT}.val_kwargs.* data.val* *.clip_ratio_c *.min_lr* *.lr_min *.lr_start "
        "*.lr_warmup_steps_ratio *.muon_*"
    ),
    "It is about logging or profiling; see Trimtab's [monitor]": (
        "*profiler.* *.trace.* *.prometheus.* trainer.logger trainer.project_name trainer.experiment_name "
        "trainer.log_* trainer.*_data_dir *.disable_log_stats *.calculate_* *metrics_interval"
    ),
    "It is for the verl plug-in; give `trimtab run` a --policy": "trimtab.*",
    "Trimtab keeps its own checkpoints, in the run folder": (
        "*.checkpoint.* trainer.resume_* trainer.default_* trainer.*ckpt* trainer.esi_*"
    ),
    "Trimtab skips a prompt that is too long, and never cuts it": "data.truncation data.filter_overlong_*",
    "Trimtab runs no code that comes with a model": "*.trust_remote_code *.external_lib",
    "Trimtab replaces groups with equal rewards, one by one": "algorithm.filter_groups.* data.gen_batch_size",
    "Trimtab schedules its own samples, and waits for a late one": "trainer.v1.* async_training.* rollout.*",
    "It tunes verl's engines or processes, and Trimtab sets up its own": (
        f"{ROLLOUT}.* actor_rollout_ref.ref.* *.fsdp_config.* *.megatron.* *.veomni.* *.torchtitan.* *.strategy "
        f"*micro_batch_size* *token_len_per_gpu {ACTOR}.use_* {MODEL}.use_* {MODEL}.enable_* *.fused_* *.tiled_mlp.* "
        f"{ACTOR}.entropy_from_* *.entropy_checkpointing *.pad_to_length *.rollout_n {ACTOR}.shuffle *seed "
        f"{OPTIM}.optimizer_impl {OPTIM}.total_training_steps {OPTIM}.zero_indexed_step "
        f"{OPTIM}.override_*offload* {OPTIM}.override_*overlap* {OPTIM}.override_*precision* *.fused *.foreach "
        f"{OPTIM}.use_checkpoint_* {OPTIM}.weight_decay_incr_style {OPTIM}.lr_wsd_* {OPTIM}.lr_warmup_init "
        "*.hybrid_engine *.nccl_timeout ray_kwargs.* transfer_queue.* data.use_shm data.return_* data.reward_fn_key "
        "data.dataloader_* reward.num_workers trainer.balance_batch trainer.ray_* trainer.device trainer.use_* "
        f"trainer.val_before_train model_engine {OPTIM}.*_dtype {OPTIM}.use_*_optimizer"
    ),
}


class Rows(NamedTuple):
    """What shows only in the training files."""

    sources: set[str]
    media: set[str]


def translate(draft: Draft, gpus: int | None) -> None:
    if gpus:
        raise InputError("--gpus is for a TRL file; verl's config says how many GPUs the job has")
    draft.refuse_unless(LACKING)
    rows = _survey(draft)
    _model(draft)
    _data(draft, rows)
    _algorithm(draft, reward_scale=_reward(draft, rows))
    for part in (_batches, _optimizer, _evaluation, _layout):
        part(draft)
    draft.leave_out_the_rest(REASONS)


def _model(draft: Draft) -> None:
    template = draft.get(str, f"{MODEL}.custom_chat_template")
    draft.put_model(draft.get(str, f"{MODEL}.path"), f"{MODEL}.path", template)
    for key, value in draft.below(f"{MODEL}.override_config").items():
        if not (key.endswith("attn_implementation") or ("drop" in key and not value)):
            draft.refuse(f"{MODEL}.override_config.{key}", "changes to the model's config")
    if draft.get(str, "trainer.resume_from_path"):
        draft.notes.append("The job starts from the model, and not from trainer.resume_from_path.")
    if adapter := draft.get(str, f"{MODEL}.lora_adapter_path", f"{MODEL}.lora.adapter_path"):
        draft.put("model", adapter=absolute(adapter))
    elif rank := draft.get(int, f"{MODEL}.lora_rank"):
        draft.put("model", lora_rank=rank, lora_alpha=draft.get(float, f"{MODEL}.lora_alpha", default=16))
        some = "LoRA on only some linear layers"
        draft.refuse_unless(
            {f"{MODEL}.target_modules": (some, ("all-linear",)), f"{MODEL}.exclude_modules": (some, ())}
        )
    elif rank := draft.get(int, f"{MODEL}.lora.rank"):
        draft.put("model", lora_rank=rank, lora_alpha=draft.get(float, f"{MODEL}.lora.alpha", default=32))
        draft.notes.append("The adapter is on every linear layer, whatever model.lora.target_modules says.")


def _data(draft: Draft, rows: Rows) -> None:
    files = draft.texts("data.train_files")
    if not files:
        raise InputError("data.train_files is not set, so there are no prompts")
    draft.put(
        "data",
        **_sources(files, "mix"),
        prompt_column=draft.get(str, "data.prompt_key"),
        max_prompt_tokens=draft.get(int, "data.max_prompt_length", default=512),
        shuffle=draft.get(bool, "data.shuffle"),
        chat_template_kwargs=draft.table("data.apply_chat_template_kwargs"),
    )
    draft.put(
        "rollout",
        group_size=draft.count(f"{ROLLOUT}.n", default=1),
        max_tokens=draft.get(int, f"{ROLLOUT}.response_length", "data.max_response_length", default=512),
        temperature=draft.get(float, f"{ROLLOUT}.temperature"),
    )
    for kind in sorted(rows.media):
        draft.refuse(f"data.{kind}_key", f"{kind}s in prompts")
    if draft.job["rollout"]["group_size"] == 1:
        draft.refuse(f"{ROLLOUT}.n", "training on one response to a prompt")
        del draft.job["rollout"]["group_size"]


def _survey(draft: Draft) -> Rows:
    """Read every row of the training files that are on this machine."""
    rows = Rows(set(), set())
    columns = {kind: draft.get(str, f"data.{kind}_key", default=f"{kind}s") for kind in MEDIA}
    for file in filter(Path.is_file, (Path(absolute(each)) for each in draft.texts("data.train_files"))):
        for row in stream_rows(file, PROMPT_DATA):
            rows.sources.add(str(row.get("data_source", "gsm8k")))
            rows.media.update(kind for kind, column in columns.items() if row.get(column))
            if rows.media:  # the job is refused anyway, and such files are large
                break
    return rows


def _sources(files: list[str], key_for_several: str) -> dict[str, Any]:
    paths = [absolute(file) for file in files]
    if len(paths) == 1:
        return {"path": paths[0]}
    names = [f"{Path(path).parent.name}/{Path(path).stem}" for path in paths]
    if len(set(names)) < len(names):
        names = [f"{name}-{number}" for number, name in enumerate(names, 1)]
    return {key_for_several: [{"path": path, "name": name} for path, name in zip(paths, names, strict=True)]}


def _reward(draft: Draft, rows: Rows) -> float:
    """Returns the range of the job's reward, as a share of verl's."""
    for section in ("custom_reward_function", "reward.custom_reward_function"):
        path = draft.get(str, f"{section}.path")
        name = draft.get(str, f"{section}.name", default="compute_score")
        for key in draft.below(f"{section}.reward_kwargs"):
            draft.refuse(f"{section}.reward_kwargs.{key}", "fixed arguments of a reward; bind them in its file")
        if path:
            draft.put("reward", function=f"{absolute(path)}:{name}")
    if "reward" in draft.job:
        return 1
    if other := next((source for source in sorted(rows.sources) if not MATH_SOURCES.search(source)), None):
        draft.refuse("reward.custom_reward_function.path", f"verl's built-in scorer for {other!r:.60}")
    draft.put("reward", function="math")
    draft.notes.append(
        "verl chooses a scorer by each row's data_source. The job has Trimtab's `math`, which gives 0 or 1 and accepts "
        "more forms of an answer. For the same scores, name verl's function in reward.function."
    )
    if not (rows.sources and all(map(SIGNED_SOURCES.fullmatch, rows.sources))):
        return 1
    draft.notes.append("verl scores this data as -1 or 1, so any penalty for length is halved to weigh the same.")
    return 0.5


def _algorithm(draft: Draft, reward_scale: float) -> None:
    scales = draft.get(bool, "algorithm.norm_adv_by_std_in_grpo", default=True)
    group = "standardized" if scales else "centered"
    advantages = {"grpo": group, "grpo_vectorized": group, "rloo": "leave_one_out", "rloo_vectorized": "leave_one_out"}
    estimator = draft.get(str, "algorithm.adv_estimator", default="gae")
    if estimator not in advantages:
        draft.refuse("algorithm.adv_estimator", "a critic" if estimator == "gae" else "that estimator of advantages")
    losses = {"vanilla": ("clip", "token"), "gspo": ("clip", "sequence_mean"), "cispo": ("cispo", "token")}
    loss, ratio = draft.choose(f"{ACTOR}.policy_loss.loss_mode", losses, "vanilla", "that loss")
    means = {"token-mean": "tokens", "seq-mean-token-mean": "sequences", "seq-mean-token-sum-norm": "max_tokens"}
    aggregation = draft.choose(f"{ACTOR}.loss_agg_mode", means, "token-mean", "that aggregation of the loss")
    clip = draft.get(float, f"{ACTOR}.clip_ratio", default=0.2)
    draft.put(
        "algorithm",
        advantage=advantages.get(estimator, group),
        loss=loss,
        ratio=ratio,
        clip_low=min(1.0, draft.get(float, f"{ACTOR}.clip_ratio_low", default=clip)),
        clip_high=draft.get(float, f"{ACTOR}.clip_ratio_high", default=clip),
        aggregation=aggregation,
    )
    if (loss, ratio) == losses["vanilla"]:
        draft.put("algorithm", dual_clip=draft.get(float, f"{ACTOR}.clip_ratio_c", default=3.0))
    if not draft.get(bool, f"{CORRECTION}.bypass_mode"):
        draft.notes.append(
            "The loss clips the ratio to the sampler's probabilities, as verl's bypass mode does. This config "
            "recomputes them in the trainer, which differs by the two engines' rounding and by any lag."
        )
    if draft.get(bool, f"{ACTOR}.use_kl_loss"):
        draft.refuse_unless({f"{ACTOR}.kl_loss_type": ("that estimator of the KL", ("low_var_kl", "k3"))})
        draft.put("algorithm", kl_coef=draft.get(float, f"{ACTOR}.kl_loss_coef", default=0.001), kl_weighted=False)
    if draft.get(bool, "algorithm.filter_groups.enable"):
        draft.put("algorithm", equal_rewards="replace")
    if draft.get(str, f"{CORRECTION}.rollout_is") and isinstance(draft.get(object, THRESHOLD), str):
        draft.refuse(THRESHOLD, "a mask on importance weights outside a range")
    for section in OVERLONG if "dapo" in (draft.get(str, name) for name in MANAGER) else ():  # no other reads it
        if draft.get(bool, f"{section}.enable"):
            penalty = reward_scale * draft.get(float, f"{section}.penalty_factor", default=1.0)
            tokens = draft.count(f"{section}.len")
            draft.put("algorithm", overlong="penalize", overlong_tokens=tokens, overlong_penalty=penalty)


def _batches(draft: Draft) -> None:
    """The controller may change the batch, so the run ends by prompts and not by steps."""
    batch = draft.count("data.train_batch_size", default=1024)
    minibatch = draft.count(f"{ACTOR}.ppo_mini_batch_size", default=256)
    if batch % minibatch:
        raise InputError(f"data.train_batch_size ({batch}) is no multiple of actor.ppo_mini_batch_size ({minibatch})")
    steps = draft.get(int, "trainer.total_training_steps")
    saves = draft.get(int, "trainer.save_freq", default=-1)
    draft.put("start", batch_groups=batch)
    draft.put(
        "train",
        epochs=draft.count("trainer.total_epochs", default=30),
        max_groups=steps and steps * batch,
        minibatches=batch // minibatch,
        reuse=draft.get(int, f"{ACTOR}.ppo_epochs"),
        keep_model_every_steps=saves if saves > 0 else None,
        seed=draft.get(int, "data.seed"),
    )


def _optimizer(draft: Draft) -> None:
    rate = draft.get(float, f"{OPTIM}.lr", default=1e-6)
    names = [f"{OPTIM}.{key}" for key in ("warmup_style", "lr_scheduler_type", "lr_decay_style")]
    named = [name for name in names if draft.get(str, name)]
    kinds = {kind: kind for kind in ("constant", "linear", "cosine")}
    schedule = draft.choose(named[0], kinds, "constant", "that schedule") if named else "constant"
    draft.put(
        "train",
        learning_rate=rate,
        weight_decay=draft.get(float, f"{OPTIM}.weight_decay", default=0.01),
        adam_betas=draft.get(list[float], f"{OPTIM}.betas"),
        adam_epsilon=draft.get(float, f"{OPTIM}.override_optimizer_config.eps"),
        max_grad_norm=draft.get(float, f"{OPTIM}.clip_grad", f"{ACTOR}.grad_clip"),
        schedule=schedule,
    )
    if schedule != "constant":
        lowest = draft.get(float, f"{OPTIM}.min_lr", f"{OPTIM}.lr_min", default=0.0)
        draft.put("train", final_rate_share=draft.get(float, f"{OPTIM}.min_lr_ratio") or (rate and lowest / rate))
    if (warmup := draft.get(int, f"{OPTIM}.lr_warmup_steps", default=-1)) > 0:
        # The scheduler steps after each minibatch if the samplers are separate, and otherwise after each step.
        calls_a_step = draft.job["train"]["minibatches"] if _mode(draft) == "separate_async" else 1
        draft.put("train", warmup_steps=-(-warmup // calls_a_step))
    else:
        draft.put("train", warmup_ratio=draft.get(float, f"{OPTIM}.lr_warmup_steps_ratio") or None)


def _evaluation(draft: Draft) -> None:
    files = draft.texts("data.val_files")
    every = draft.get(int, "trainer.test_freq", default=-1)
    if every <= 0 or not files:
        return
    temperature = draft.get(float, f"{ROLLOUT}.val_kwargs.temperature", default=0.0)
    samples = draft.get(int, f"{ROLLOUT}.val_kwargs.n", default=1) if temperature else 1
    draft.put("eval", **_sources(files, "sets"), every_steps=every, temperature=temperature, samples=samples)
    paths = [Path(absolute(file)) for file in files]
    if (most := draft.get(int, "data.val_max_samples", default=-1)) > 0:
        draft.put("eval", max_prompts=most)
    elif all(path.is_file() for path in paths):
        draft.put("eval", max_prompts=max(1, *(sum(1 for _ in stream_rows(path, PROMPT_DATA)) for path in paths)))
    else:
        draft.notes.append("The held-out files aren't here to be counted. To score every row, raise eval.max_prompts.")
    top_p = draft.get(float, f"{ROLLOUT}.val_kwargs.top_p", default=1.0)
    top_k = draft.get(int, f"{ROLLOUT}.val_kwargs.top_k", default=-1)
    if temperature:
        draft.put("eval", top_p=top_p if top_p < 1 else None, top_k=top_k if top_k > 0 else None)


def _mode(draft: Draft) -> str:
    if draft.get(int, "rollout.nnodes"):
        raise InputError("this is the config of one of verl's experimental trainers; import that of trainer.main_ppo")
    is_v1 = draft.get(bool, "trainer.use_v1", default=True)
    modes = {mode: mode for mode in MODES}
    return draft.choose("trainer.v1.trainer_mode", modes, "sync", "that trainer") if is_v1 else "sync"


def _layout(draft: Draft) -> None:
    mode = _mode(draft)
    nodes = draft.count("trainer.nnodes", default=1)
    trainers = nodes * draft.count("trainer.n_gpus_per_node", default=8)
    sampler_nodes = draft.count(f"{ROLLOUT}.nnodes") if mode == "separate_async" else 0
    samplers = sampler_nodes and sampler_nodes * draft.count(f"{ROLLOUT}.n_gpus_per_node", default=8)
    draft.put_layout(trainers, samplers, draft.count(f"{ROLLOUT}.tensor_model_parallel_size", default=2))
    if nodes > 1:
        draft.put("cluster", address="auto")
    seats = draft.get(int, f"{ROLLOUT}.max_num_seqs", default=256)
    lag = 0
    if mode != "sync":  # the batches that are sent ahead decide the lag, and the threshold only drops stragglers
        ahead = draft.get(float, f"trainer.v1.{mode}.num_warmup_batches", default=1)
        lag = round(ahead)
        threshold = draft.get(int, "trainer.v1.sampler.max_off_policy_threshold")
        draft.put("train", staleness_ceiling=max(lag, threshold - 1 if threshold else 8))
    draft.put("start", max_staleness=lag, concurrency=seats)
    draft.put("rollout", max_concurrency=seats if seats > 512 else None)
    sizes = (
        "ulysses_sequence_parallel_size",
        "fsdp_config.ulysses_sequence_parallel_size",
        "megatron.context_parallel_size",
    )
    team = max(draft.count(f"{ACTOR}.{key}", default=1) for key in sizes)
    draft.put("train", context_parallel=team if team > 1 else None)
