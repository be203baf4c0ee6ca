"""The schema of a job file."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from controller.knobs import Knobs, Limits
from controller.section import Section
from controller.setting import Setting, scale_limit
from trimtab.config.adapter_files import read_adapter_info
from trimtab.config.algorithm import Algorithm
from trimtab.config.gpus import GpuName
from trimtab.config.rate_checks import check_rate_ceiling
from trimtab.config.settings import absolute_path, read_settings, validated
from trimtab.data.sources import resolve_source
from trimtab.errors import InputError

if TYPE_CHECKING:
    from trainer.updates import Updates

DEFAULT_STEPS = 100
DEFAULT_MAX_STALENESS = 4
DEFAULT_CONCURRENCY = 32
ENVIRONMENTS_REWARD = "environment"
LOOPBACK = "127.0.0.1"
NOT_IN_WANDB_PROJECTS = "/\\#?%:"


class Model(Section):
    name: str = Field(min_length=1, description="A Hugging Face model's name or folder")
    revision: str | None = Field(None, min_length=1, description="A hub model's branch, tag or commit; by default main")
    chat_template: str | None = Field(
        None, min_length=1, description="A Jinja file to use in place of the model's chat template, and to save with it"
    )
    dtype: Literal["auto", "bfloat16", "float32"] = Field(
        "auto", description="For sampling and training; auto is bfloat16 if the hardware has it"
    )
    lora_rank: int | None = Field(None, ge=1, description="Train a LoRA adapter of this rank on every linear layer")
    lora_alpha: float | None = Field(None, gt=0, description="Scales the adapter by alpha / rank; by default 2 x rank")
    merge_lora: bool = Field(False, description="Also save the model with the adapter merged, in `merged/`")
    adapter: str | None = Field(
        None, min_length=1, description="A LoRA adapter's folder to start from; sets the rank and alpha"
    )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.lora_rank is None and self.adapter is None and (self.lora_alpha or self.merge_lora):
            raise ValueError("lora_alpha and merge_lora need a lora_rank")
        return self


class Source(Section):
    """One of several datasets. A column that it doesn't name is the one that `[data]` names, or is guessed."""

    path: str = Field(min_length=1, description="A file, folder or Hugging Face dataset")
    name: str | None = Field(None, min_length=1, description="Its name in the records; by default from its path")
    subset: str | None = None
    split: str | None = None
    prompt_column: str | None = None
    answer_column: str | None = None
    prompt_format: str | None = Field(None, min_length=1)

    @property
    def label(self) -> str:
        return self.name or "/".join(filter(None, (Path(self.path).stem, self.subset, self.split)))


class WeightedSource(Source):
    weight: float | None = Field(
        None, gt=0, le=1e12, description="Its relative share of the prompts; by default its row count"
    )


def _check_sources(section: "Data | Eval", sources: Sequence[Source], key: str) -> None:
    if given := [name for name in ("path", "subset", "split") if sources and getattr(section, name)]:
        raise ValueError(f"{given[0]} and {key} are both given; move {given[0]} into an entry of {key}")
    labels = [source.label for source in sources]
    if twice := next((label for label in labels if labels.count(label) > 1), None):
        raise ValueError(f"two entries of {key} are both called {twice!r}; give each a name of its own")


class Data(Section):
    path: str | None = Field(
        None, min_length=1, description="A file, folder or Hugging Face dataset; required without `mix`"
    )
    subset: str | None = Field(None, description="A Hugging Face dataset's subset")
    split: str | None = Field(None, description="Its split; by default `train`")
    prompt_column: str | None = Field(None, description="The prompts' column; guessed if obvious")
    answer_column: str | None = Field(None, description="The answers' column; guessed if obvious")
    system_prompt: str | None = Field(None, description="The system message for prompts that have none")
    max_prompt_tokens: int = Field(1024, ge=1, description="Longer prompts are skipped and counted, never truncated")
    shuffle: bool = Field(True, description="Shuffle the rows each epoch")
    prompt_format: str | None = Field(
        None, min_length=1, description="Build prompts from several columns, as in `{Body} {Question}`"
    )
    apply_chat_template: Literal["auto"] | bool = Field(
        "auto", description="Apply the chat template to text; auto skips templated text"
    )
    chat_template_kwargs: dict[str, Any] | None = Field(
        None, description="The chat template's arguments, such as `{ enable_thinking = false }`"
    )
    keep_unanswered: bool = Field(False, description="Keep rows with no answer, even if the reward reads answers")
    skip_equal_prompts: bool = Field(
        False, description="Give fewer turns to a prompt whose rewards keep coming out equal"
    )
    mix: list[WeightedSource] | None = Field(None, min_length=1)

    @field_validator("apply_chat_template", mode="before")
    @classmethod
    def _is_a_switch(cls, given: object) -> object:
        if given != "auto" and not isinstance(given, bool):
            raise ValueError(f'it is {given!r:.100}, but it should be "auto", or true or false without quotes')
        return given

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.prompt_format and self.prompt_column:
            raise ValueError("prompt_format and prompt_column both say where the prompts are; remove one")
        if not (self.path or self.mix):
            raise ValueError("data.path is required, or else [[data.mix]] with a path in each entry")
        _check_sources(self, self.mix or (), "mix")
        if len({source.weight is None for source in self.mix or ()}) > 1:
            raise ValueError("only some entries of mix have a weight; give one to all of them, or to none")
        return self


class Eval(Section):
    path: str | None = Field(None, min_length=1, description="A held-out set with the data's columns")
    subset: str | None = Field(None, description="A Hugging Face dataset's subset")
    split: str | None = Field(None, description="Its split, such as `test`")
    every_steps: int = Field(20, ge=1, description="Steps between evaluations; the start and end are scored too")
    max_prompts: int = Field(256, ge=1, description="The size of each set's fixed random sample")
    samples: int = Field(1, ge=1, le=1024, description="Responses per prompt; the largest k of pass@k")
    temperature: float | None = Field(None, ge=0, description="0 is greedy; by default `rollout.temperature`")
    top_p: float = Field(1.0, gt=0, le=1, description="Sample from the likeliest tokens that have this probability")
    top_k: int | None = Field(None, ge=1, description="Sample from this many of the likeliest tokens")
    pass_reward: float = Field(1.0, description="The lowest reward that passes")
    overlap: bool = Field(False, description="Keep training during an evaluation, which changes its weights")
    sets: list[Source] | None = Field(None, min_length=1)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        _check_sources(self, self.sets or (), "sets")
        if self.temperature == 0 and self.samples > 1:
            raise ValueError(
                f"samples is {self.samples}, but at temperature 0 they would all be the same; raise the temperature, "
                "or set samples = 1"
            )
        if self.temperature and self.temperature < 0.01:
            raise ValueError(f"temperature is {self.temperature}; use 0 for greedy decoding, or 0.01 or more")
        return self

    @property
    def given(self) -> bool:
        return bool(self.path or self.sets)


class Reward(Section):
    function: str = Field(
        "math", description="`math`, `FILE.py:FUNCTION`, or `environment` for only the environment's reward"
    )
    workers: int | None = Field(
        None, ge=1, description="Reward processes; by default a quarter of the cores, from 1 to 16"
    )
    timeout_s: float = Field(60.0, gt=0, description="The time limit for scoring a group")
    max_failed_share: float = Field(
        0.1, ge=0, lt=1, description="Stop if the reward fails on more than this share of the last 100 groups"
    )
    functions: dict[str, str] | None = Field(
        None, min_length=1, description="Named rewards to add up, in place of `function`"
    )
    weights: dict[str, float] | None = Field(None, description="Each reward's weight, by name; by default 1")
    on_workers: bool = Field(
        False, description="Score on the workers' nodes, not the driver's; always on with an environment"
    )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.functions and self.function != "math":
            raise ValueError("function and functions are both given; make function an entry of functions")
        return self


class Environment(Section):
    tools: str | None = Field(None, min_length=1, description="A list of functions to call, as `FILE.py:NAME`")
    factory: str | None = Field(
        None, min_length=1, description="An environment's class or factory function, as `FILE.py:NAME`"
    )
    agent: str | None = Field(
        None, min_length=1, description="A function that plays an episode through an OpenAI client, as `FILE.py:NAME`"
    )
    host: str = Field(LOOPBACK, min_length=1, description="The address of an agent's endpoint; `0.0.0.0` is every one")
    max_turns: int = Field(8, ge=1, le=10_000, description="The most replies in an episode")
    max_turn_tokens: int | None = Field(None, ge=1, description="The most tokens in a reply")
    max_observation_tokens: int = Field(2048, ge=16, description="A longer observation or tool result loses its middle")
    timeout_s: float = Field(
        300.0,
        gt=0,
        le=1e6,
        description="A slower tool or environment call, or a longer pause of an agent, fails its group",
    )
    max_episodes: int = Field(1024, ge=1, description="Every policy's ceiling on episodes in flight")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not (self.tools or self.factory or self.agent):
            raise ValueError('it needs tools = "FILE.py:NAME", factory = "FILE.py:NAME", or both; or else an agent')
        if self.agent and (self.tools or self.factory):
            raise ValueError("an agent runs its own tools, so remove either agent, or tools and factory")
        if self.host != LOOPBACK and not self.agent:
            raise ValueError("host has no effect without an agent")
        return self


class Rollout(Section):
    engine: Literal["auto", "vllm", "torch"] = Field(
        "auto", description="The sampling engine; auto is vLLM if usable, else torch"
    )
    group_size: int = Field(8, ge=2, description="Rollouts per prompt, which form a group")
    max_tokens: int = Field(256, ge=1, description="The most tokens in a response, or in an episode after its prompt")
    temperature: float = Field(1.0, ge=0.01, description="The sampling temperature; there is no top-p or top-k")
    max_concurrency: int = Field(512, ge=1, description="Every policy's ceiling on concurrency")
    gpu_memory_share: float = Field(
        0.8, gt=0, lt=1, description="The engine's share of GPU memory, for weights and KV cache"
    )
    cpu_kv_cache_gb: float = Field(1.0, gt=0, description="Each CPU sampler's KV cache")
    stop: list[Annotated[str, Field(min_length=1, max_length=1000)]] | None = Field(
        None, description="End a response with the token that completes one of these strings"
    )


class Train(Section):
    steps: int | None = Field(None, ge=1, description=f"End after this many steps; {DEFAULT_STEPS} if no end is set")
    max_groups: int | None = Field(None, ge=1, description="End after training on this many groups")
    epochs: float | None = Field(None, gt=0, le=1e9, description="End after this many groups for each usable row")
    max_time_s: float | None = Field(None, gt=0, description="End at the first step past this time, excluding start-up")
    target_reward: float | None = Field(None, description="End when the mean reward of recent groups reaches this")
    target_window_groups: int = Field(64, ge=1, description="The groups that `target_reward` averages")
    stop_after_plateau_steps: int | None = Field(
        None, ge=1, description="End once the run has been stalled, or its task solved, for this many steps"
    )
    learning_rate: float = Field(1e-6, gt=0, description="AdamW's learning rate at the starting batch size")
    max_learning_rate: float | None = Field(
        None, gt=0, description="The rate's ceiling for every policy, warm start and study"
    )
    minibatches: int = Field(1, ge=1, le=1024, description="Divide each batch among this many optimizer updates")
    reuse: int = Field(1, ge=1, le=64, description="How many times a step trains on each of its groups")
    weight_decay: float = Field(0.0, ge=0, description="AdamW's weight decay")
    max_grad_norm: float = Field(1.0, gt=0, description="Clip the gradient to this norm")
    max_importance_weight: float = Field(2.0, ge=1, description="The cap on a token's importance weight")
    trust_region: float = Field(
        0.2,
        gt=0,
        le=1,
        description="Mask a token once its advantage has pushed its probability this far from the sampler's",
    )
    micro_batch_tokens: int = Field(
        4096,
        ge=1,
        description="A rank's tokens in a pass, with each prompt; if unset, 2048 on CPU, and more on a GPU with room",
    )
    context_parallel: int = Field(1, ge=1, le=128, description="The trainer ranks that share one sequence")
    activation_checkpointing: bool | None = Field(
        None, description="Recompute activations to save memory; by default on for GPUs"
    )
    compile: bool | None = Field(
        None, description="Fuse the trainer's norms, RoPE and MLPs; by default on GPUs, for the families that it knows"
    )
    offload: bool = Field(True, description="Keep a trainer's state in CPU memory while its GPU is lent")
    checkpoint_every_steps: int | None = Field(None, ge=1, description="Also checkpoint at this interval")
    checkpoint_every_s: float = Field(1800.0, gt=0, description="Checkpoint this often, and when the run stops")
    keep_checkpoints: int = Field(2, ge=0, description="Checkpoints to keep; 0 keeps one until the run finishes")
    noise_every_steps: int = Field(1, ge=1, description="Steps between measurements of gradient noise")
    staleness_ceiling: int = Field(8, ge=0, description="Every policy's ceiling on the staleness limit")
    seed: int = Field(0, ge=0, lt=2**31, description="Seeds prompt order and sampling")
    warmup_steps: int = Field(0, ge=0, description="Steps of linear warm-up")
    warmup_ratio: float | None = Field(
        None, ge=0, lt=1, description="The share of the run that warms up, in place of that"
    )
    schedule: Literal["constant", "linear", "cosine"] = Field(
        "constant", description="The rate's decay after warm-up, by the share of the run done"
    )
    final_rate_share: float = Field(0.0, ge=0, le=1, description="A schedule ends at this share of the rate")
    adam_betas: list[Annotated[float, Field(ge=0, lt=1)]] = Field(
        [0.9, 0.999], min_length=2, max_length=2, description="AdamW's betas"
    )
    adam_epsilon: float = Field(1e-8, ge=1e-18, le=1, description="AdamW's epsilon")
    keep_best: bool = Field(True, description="Keep the model with the best held-out reward in `models/`")
    keep_model_every_steps: int | None = Field(None, ge=1, description="Also keep the model at this interval")

    @property
    def updates(self) -> "Updates":
        from trainer.updates import Updates  # it imports numpy, which reading a job doesn't need

        return Updates(self.minibatches, self.reuse)

    @property
    def momentum(self) -> float:
        """The share of Adam's momentum that lasts from one step to the next."""
        return self.adam_betas[0] ** self.updates.per_step

    @property
    def has_length(self) -> bool:
        """Whether it is known how far along the run is."""
        return bool(self.steps or self.max_groups or self.epochs or self.max_time_s)

    def most_groups(self, rows: int) -> int | None:
        """The groups after which a run on so many usable rows ends."""
        return min(filter(None, (self.max_groups, math.ceil((self.epochs or 0) * rows))), default=None)

    @property
    def max_rate_scale(self) -> float | None:
        return scale_limit(self.learning_rate, self.max_learning_rate)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        check_rate_ceiling(self.learning_rate, self.max_learning_rate)
        if self.schedule == "constant" and self.final_rate_share:
            raise ValueError('final_rate_share has no effect, as schedule is "constant"; choose linear or cosine')
        if self.warmup_steps and self.warmup_ratio:
            raise ValueError("warmup_steps and warmup_ratio both say how long the warm-up is; remove one")
        follows_the_run = self.schedule != "constant" or self.warmup_ratio
        if follows_the_run and self.target_reward is not None and not self.has_length:
            what = "warmup_ratio" if self.warmup_ratio else f"a {self.schedule} schedule"
            raise ValueError(f"{what} must know where the run ends; set steps, max_groups, epochs or max_time_s")
        return self


class Start(Section):
    trainers: int | None = Field(None, ge=1, description="The starting trainer slots; by default half")
    colocated: bool | None = Field(None, description="Start with every slot both training and sampling, in turns")
    batch_groups: int = Field(16, ge=1, description="The starting batch size, in groups")
    max_staleness: int | None = Field(
        None, ge=0, description="The starting staleness limit, in steps; by default 4, or a lower ceiling"
    )
    concurrency: int | None = Field(None, ge=1, description="A sampler's rollouts at once; by default 32")
    episodes: int | None = Field(
        None, ge=1, description="An environment's starting episodes in flight; by default the limit + 1 batches"
    )

    def check_against(self, limits: Limits) -> None:
        most = max(limits.slots - 1, limits.min_trainers)
        if self.colocated and self.trainers not in (None, limits.slots):
            raise ValueError(f"start.trainers is {self.trainers}, but start.colocated has every slot train; remove one")
        if self.trainers is not None and not self.colocated and not limits.min_trainers <= self.trainers <= most:
            raise ValueError(
                f"start.trainers is {self.trainers}, but with {limits.slots} slots it must be from "
                f"{limits.min_trainers} to {most}; to have every slot both train and sample, use the sync policy, "
                "or set start.colocated = true to start so"
            )
        for key, limit in (("max_staleness", "staleness_ceiling"), ("concurrency", "max_concurrency")):
            value = getattr(self, key) or 0
            highest = getattr(limits, limit)
            if value > highest:
                raise ValueError(f"start.{key} is {value}, above {limit} ({highest})")
        if self.episodes and not limits.max_episodes:
            raise ValueError("start.episodes has no effect without an [environment]")
        if limits.max_episodes and limits.max_episodes < limits.group_size:
            raise ValueError(f"environment.max_episodes is {limits.max_episodes}, less than one group")
        if self.episodes and not limits.group_size <= self.episodes <= (limits.max_episodes or 0):
            raise ValueError(
                f"start.episodes is {self.episodes}, but it must be from the group size ({limits.group_size}) to "
                f"environment.max_episodes ({limits.max_episodes})"
            )

    def knobs(self, limits: Limits) -> Knobs:
        limit = DEFAULT_MAX_STALENESS if self.max_staleness is None else self.max_staleness
        concurrency = self.concurrency or DEFAULT_CONCURRENCY
        knobs = Knobs(self.trainers or limits.slots // 2, self.batch_groups, limit, concurrency)
        return limits.made_workable(knobs._replace(trainers=limits.slots, lending=1) if self.colocated else knobs)


class Cluster(Section):
    address: str | None = Field(None, min_length=1, description="A Ray cluster to join; by default a private one")
    device: Literal["auto", "cuda", "cpu"] = Field("auto", description="auto is CUDA if there is a GPU")
    slots: int | None = Field(None, ge=1, description="Slots to use; by default all GPUs, or 2 to 4 on CPU")
    gpus_per_slot: int = Field(
        1, ge=1, description="A slot's GPUs run one tensor-parallel vLLM engine, or a trainer rank each"
    )
    gpu: GpuName | None = Field(None, description="A GPU type for `--dry-run` to check memory without one")
    weight_sync: Literal["auto", "broadcast", "object_store"] = Field(
        "auto", description="How weights reach samplers; auto is broadcast on GPUs, and object_store on CPU"
    )
    min_trainers: int = Field(1, ge=1, description="The fewest trainer slots; raised if GPU memory needs more")
    cpu_share: float | None = Field(
        None,
        gt=0,
        le=1,
        description="Each CPU slot's share of a core; by default 0.8 x cores / slots if slots outnumber cores",
    )
    profile: str | None = Field(None, description="A profile's name or file: the controller's first guess at costs")
    timeout_s: float = Field(3600.0, gt=0, description="The time limit for start-up, a step or a checkpoint")
    hang_timeout_s: float = Field(300.0, gt=0, description="Replace a worker that is silent this long")
    max_recoveries: int = Field(5, ge=0, description="Fail after more faults than this with no new step")


class Monitor(Section):
    line_every_s: float | None = Field(
        None, ge=0, description="The least time between two steps' lines; by default 5 on a terminal, and else 0"
    )
    rollouts_mb: float = Field(
        2000.0, ge=0, description="Keep every rollout up to this size on disk, and a sample beyond it; 0 keeps none"
    )
    port: int | None = Field(None, ge=1, le=65535, description="Serve `/metrics` on this port")
    host: str = Field(LOOPBACK, min_length=1, description="The address to serve on; `0.0.0.0` is every interface")
    tensorboard: bool = Field(False, description="Log steps to the run's `tensorboard/`")
    wandb: str | None = Field(
        None, min_length=1, max_length=128, description="Log steps to this Weights & Biases project"
    )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.port is None and self.host != LOOPBACK:
            raise ValueError(f"host is {self.host!r}, but nothing is served without a port; set one")
        if set(self.wandb or "") & set(NOT_IN_WANDB_PROJECTS):
            raise ValueError(
                f"wandb is {self.wandb!r}, but a project's name can't contain any of {NOT_IN_WANDB_PROJECTS} "
                "(give the team in WANDB_ENTITY)"
            )
        return self


class Job(Section):
    format_version: Literal[1] = 1
    model: Model
    data: Data
    eval: Eval = Eval()
    reward: Reward = Reward()
    algorithm: Algorithm = Algorithm()
    environment: Environment | None = None
    rollout: Rollout = Rollout()
    train: Train = Train()
    start: Start = Start()
    cluster: Cluster = Cluster()
    monitor: Monitor = Monitor()

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        ramp = self.algorithm.overlong_tokens or 0
        if ramp > self.rollout.max_tokens:
            raise ValueError(
                f"algorithm.overlong_tokens is {ramp}; lower it to rollout.max_tokens ({self.rollout.max_tokens})"
            )
        if self.reward.function == ENVIRONMENTS_REWARD and not self.hands_over_rows:
            raise ValueError(f'reward.function is "{ENVIRONMENTS_REWARD}", but there is no factory or agent')
        if self.environment and self.eval.samples > self.environment.max_episodes:
            raise ValueError(f"eval.samples is {self.eval.samples}, above environment.max_episodes")
        return self

    @property
    def hands_over_rows(self) -> bool:
        """Whether an environment or an agent gets the whole row. It may then make the prompt, and give the reward."""
        return bool(self.environment and (self.environment.factory or self.environment.agent))

    def limits(self, slots: int) -> Limits:
        """The limits on the knobs for this many slots. Raises InputError if the job can't run on them."""
        fewest = self.cluster.min_trainers
        if slots < fewest:
            raise InputError(f"the trainer needs {fewest} slots (cluster.min_trainers), and there are {slots}")
        limits = Limits(
            slots=slots,
            min_trainers=self.cluster.min_trainers,
            staleness_ceiling=self.train.staleness_ceiling,
            max_concurrency=self.rollout.max_concurrency,
            group_size=self.rollout.group_size,
            max_tokens=self.rollout.max_tokens,
            reward_workers=self.reward.workers,
            replaces_equal=self.algorithm.resolved().equal_rewards == "replace",
            max_episodes=self.environment.max_episodes if self.environment else None,
            momentum=self.train.momentum,
        )
        try:
            self.start.check_against(limits)
        except ValueError as error:
            raise InputError(str(error)) from None
        return limits

    def setting(self, slots: int, architecture: str | None = None, device: str | None = None) -> Setting:
        """What a policy's findings are matched against. The job's `auto` values must have been resolved."""
        model = self.model
        width = self.cluster.gpus_per_slot
        return Setting(
            model=Path(model.name).name + (f" with LoRA rank {model.lora_rank}" if model.lora_rank else ""),
            architecture=architecture,
            hardware=device and f"slots of {width} x {device}, with the {self.rollout.engine} engine in {model.dtype}",
            slots=slots,
            learning_rate=self.train.learning_rate,
            batch_groups=min(self.start.batch_groups, 2**20),
        )

    def updated(self, **sections: dict[str, object]) -> Self:
        changes = {name: getattr(self, name).model_copy(update=values) for name, values in sections.items()}
        return self.model_copy(update=changes)


def load_job(path: Path, overrides: Iterable[str] = ()) -> Job:
    """Read a job file, make its paths absolute, and give it the default number of steps if nothing else ends it."""
    if path.is_dir():
        inside = path / "job.toml"
        raise InputError(
            f"{path} is a folder; " + (f"did you mean {inside}?" if inside.exists() else "give a job file")
        )
    job = validated(Job, read_settings(path, overrides), str(path))
    if job.eval != Eval() and not job.eval.given:
        raise InputError(f"{path}: [eval] needs a path, or [[eval.sets]]")
    names_a_reward = "function" in job.reward.model_fields_set
    job = _with_absolute_paths(job, path.parent)
    if job.hands_over_rows and not job.reward.functions and not names_a_reward:
        job = job.updated(reward={"function": ENVIRONMENTS_REWARD})
    if not job.train.has_length and job.train.target_reward is None:
        job = job.updated(train={"steps": DEFAULT_STEPS})
    if job.model.adapter:
        job = with_adapter(job, str(absolute_path(job.model.adapter, path.parent)))
    return job


def _with_absolute_paths(job: Job, folder: Path) -> Job:
    """Hub names, and the names of what is built in or shipped, stay as they are."""

    def code(given: str) -> str:
        file, colon, name = given.rpartition(":")
        if colon:
            return f"{absolute_path(file, folder)}:{name}"
        return str(absolute_path(given, folder)) if given.endswith(".py") else given

    def code_keys(section: Section, *keys: str) -> dict[str, object]:
        return {key: code(getattr(section, key)) for key in keys if getattr(section, key)}

    def source(given: str | None) -> str | None:
        return given and resolve_source(given, folder)

    def entries(given: Sequence[Source] | None) -> list[Source] | None:
        return [each.model_copy(update={"path": source(each.path)}) for each in given] if given else None

    model = absolute_path(job.model.name, folder)
    if job.model.name.startswith((".", "~")) or model.is_dir():
        job = job.updated(model={"name": str(model)})
    if job.model.chat_template:
        job = job.updated(model={"chat_template": str(absolute_path(job.model.chat_template, folder))})
    if job.cluster.profile:
        profile = absolute_path(job.cluster.profile, folder)
        if profile.is_file():
            job = job.updated(cluster={"profile": str(profile)})
    if job.environment:
        job = job.updated(environment=code_keys(job.environment, "tools", "factory", "agent"))
    if job.reward.functions:
        job = job.updated(reward={"functions": {name: code(each) for name, each in job.reward.functions.items()}})
    return job.updated(
        data={"path": source(job.data.path), "mix": entries(job.data.mix)},
        eval={"path": source(job.eval.path), "sets": entries(job.eval.sets)},
        reward={"function": code(job.reward.function)},
        algorithm=code_keys(job.algorithm, "loss", "advantage"),
    )


def with_adapter(job: Job, folder: str) -> Job:
    adapter = read_adapter_info(folder)
    values: dict[str, object] = {"lora_rank": adapter.rank, "lora_alpha": adapter.alpha}
    for key, value in values.items():
        given = getattr(job.model, key)
        if given not in (None, value):
            raise InputError(f"model.{key} is {given}, but the adapter in {folder} has {value}; remove the key")
    return job.updated(model=values | {"adapter": folder})
