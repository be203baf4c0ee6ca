"""The schema of a job file."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from controller.knobs import Knobs, Limits
from controller.section import Section
from controller.setting import Setting, scale_limit
from trimtab.config.adapter_files import read_adapter_info
from trimtab.config.algorithm import Algorithm
from trimtab.config.gpus import GpuName
from trimtab.config.settings import read_settings, validated
from trimtab.data.dataset import resolve_source
from trimtab.errors import InputError

DEFAULT_STEPS = 100
DEFAULT_MAX_STALENESS = 4
DEFAULT_CONCURRENCY = 32
ENVIRONMENTS_REWARD = "environment"
LOOPBACK = "127.0.0.1"
NOT_IN_WANDB_PROJECTS = "/\\#?%:"


class Model(Section):
    name: str = Field(min_length=1, description="A model's name on the Hugging Face hub, or its folder")
    dtype: Literal["auto", "bfloat16", "float32"] = Field(
        "auto", description="The dtype for sampling and training; auto is bfloat16 where the hardware has it"
    )
    lora_rank: int | None = Field(None, ge=1, description="Train a LoRA adapter of this rank on every linear layer")
    lora_alpha: float | None = Field(
        None, gt=0, description="The adapter is scaled by alpha / rank; by default alpha is 2 x rank"
    )
    merge_lora: bool = Field(False, description="Also save the model with its adapter merged in, as `merged/`")
    adapter: str | None = Field(
        None, min_length=1, description="The folder of a LoRA adapter to start from, which gives the rank and alpha"
    )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.lora_rank is None and self.adapter is None and (self.lora_alpha or self.merge_lora):
            raise ValueError("lora_alpha and merge_lora need a lora_rank")
        return self


class Source(Section):
    """One of several datasets. A column that it doesn't name is the one that `[data]` names, or is guessed."""

    path: str = Field(min_length=1, description="A file, or a Hugging Face dataset's name or folder")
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
        None, gt=0, le=1e12, description="Its relative share of the prompts; by default, its number of rows"
    )


def _check_sources(section: "Data | Eval", sources: Sequence[Source], key: str) -> None:
    if given := [name for name in ("path", "subset", "split") if sources and getattr(section, name)]:
        raise ValueError(f"{given[0]} and {key} are both given; move {given[0]} into an entry of {key}")
    labels = [source.label for source in sources]
    if twice := next((label for label in labels if labels.count(label) > 1), None):
        raise ValueError(f"two entries of {key} are both called {twice!r}; give each a name of its own")


class Data(Section):
    path: str | None = Field(
        None, min_length=1, description="A file, or a Hugging Face dataset's name or folder; required without `mix`"
    )
    subset: str | None = Field(None, description="The subset of a Hugging Face dataset")
    split: str | None = Field(None, description="The split of a Hugging Face dataset; by default `train`")
    prompt_column: str | None = Field(None, description="The column of prompts; by default it is guessed, if obvious")
    answer_column: str | None = Field(None, description="The column of answers; by default it is guessed, if obvious")
    system_prompt: str | None = Field(None, description="A system message for every prompt that has none")
    max_prompt_tokens: int = Field(1024, ge=1, description="Longer prompts are skipped and counted, never truncated")
    shuffle: bool = Field(True, description="Take the rows in a new random order each epoch")
    prompt_format: str | None = Field(
        None, min_length=1, description="Build each prompt from several columns, as in `{Body} {Question}`"
    )
    apply_chat_template: Literal["auto"] | bool = Field(
        "auto", description="Whether text goes through the chat template; auto leaves templated text as it is"
    )
    chat_template_kwargs: dict[str, Any] | None = Field(
        None, description="Arguments for the chat template, such as `{ enable_thinking = false }`"
    )
    keep_unanswered: bool = Field(False, description="Train on rows with no answer, even if the reward reads answers")
    skip_equal_prompts: bool = Field(
        False, description="Skip a prompt for some epochs once its groups keep having equal rewards"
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
    path: str | None = Field(None, min_length=1, description="A held-out set, with the same columns as the data")
    subset: str | None = Field(None, description="The subset of a Hugging Face dataset")
    split: str | None = Field(None, description="The split of a Hugging Face dataset, such as `test`")
    every_steps: int = Field(20, ge=1, description="Steps between evaluations; the start and end are scored too")
    max_prompts: int = Field(256, ge=1, description="The size of the fixed random sample of prompts from each set")
    samples: int = Field(1, ge=1, le=1024, description="The responses to each prompt, which give pass@k up to this k")
    temperature: float | None = Field(
        None, ge=0, description="The sampling temperature, where 0 is greedy; by default `rollout.temperature`"
    )
    pass_reward: float = Field(1.0, description="A response passes if its reward is at least this")
    overlap: bool = Field(False, description="Go on training during an evaluation, whose weights then change under it")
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
        "math", description="The reward: `math`, your own as `FILE.py:FUNCTION`, or `environment` for only that one's"
    )
    workers: int | None = Field(
        None, ge=1, description="The number of reward processes; by default a quarter of the cores, from 1 to 16"
    )
    timeout_s: float = Field(60.0, gt=0, description="The time allowed for scoring one group")
    max_failed_share: float = Field(
        0.1, ge=0, lt=1, description="The run stops if the reward fails on more than this share of the last 100 groups"
    )
    functions: dict[str, str] | None = Field(
        None, min_length=1, description="Several rewards by name, in place of `function`; their scores are added"
    )
    weights: dict[str, float] | None = Field(None, description="Factors on rewards, by name; by default 1")
    on_workers: bool = Field(
        False, description="Score on the workers' nodes, and not the driver's; a job with an environment always does"
    )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.functions and self.function != "math":
            raise ValueError("function and functions are both given; make function an entry of functions")
        return self


class Environment(Section):
    tools: str | None = Field(None, min_length=1, description="A list of functions to call, as `FILE.py:NAME`")
    factory: str | None = Field(
        None, min_length=1, description="A class or function that makes an environment, as `FILE.py:NAME`"
    )
    max_turns: int = Field(8, ge=1, le=10_000, description="The most replies of the model in one episode")
    max_turn_tokens: int | None = Field(None, ge=1, description="The most tokens in one reply")
    max_observation_tokens: int = Field(
        2048, ge=16, description="A longer observation or tool result has its middle cut out"
    )
    timeout_s: float = Field(
        300.0, gt=0, le=1e6, description="A call of a tool or an environment that takes longer fails its group"
    )
    max_episodes: int = Field(1024, ge=1, description="The most episodes in flight that any policy may set")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not (self.tools or self.factory):
            raise ValueError('it needs tools = "FILE.py:NAME", factory = "FILE.py:NAME", or both')
        return self


class Rollout(Section):
    engine: Literal["auto", "vllm", "torch"] = Field(
        "auto", description="The sampling engine; auto is vLLM where it is usable, and otherwise torch"
    )
    group_size: int = Field(8, ge=2, description="The rollouts sampled for each prompt, which form a group")
    max_tokens: int = Field(
        256, ge=1, description="The most tokens in a response, or in all of an episode after its prompt"
    )
    temperature: float = Field(1.0, ge=0.01, description="The sampling temperature; top-p and top-k are never applied")
    max_concurrency: int = Field(512, ge=1, description="The highest concurrency that any policy may set")
    gpu_memory_share: float = Field(
        0.8, gt=0, lt=1, description="The share of a GPU's memory that the engine takes for weights and KV cache"
    )
    cpu_kv_cache_gb: float = Field(1.0, gt=0, description="The size of each CPU sampler's KV cache")
    stop: list[Annotated[str, Field(min_length=1, max_length=1000)]] | None = Field(
        None, description="A response ends with the token that completes any of these strings"
    )


class Train(Section):
    steps: int | None = Field(None, ge=1, description=f"End after this many steps; {DEFAULT_STEPS} if no end is set")
    max_groups: int | None = Field(None, ge=1, description="End after training on this many groups")
    max_time_s: float | None = Field(
        None, gt=0, description="End at the first step after this much time, not counting start-up"
    )
    target_reward: float | None = Field(None, description="End when the mean reward of recent groups reaches this")
    target_window_groups: int = Field(64, ge=1, description="How many groups `target_reward` is averaged over")
    learning_rate: float = Field(1e-6, gt=0, description="AdamW's learning rate at the starting batch size")
    max_learning_rate: float | None = Field(
        None, gt=0, description="No policy, warm start or study may raise the learning rate above this"
    )
    weight_decay: float = Field(0.0, ge=0, description="AdamW's weight decay")
    max_grad_norm: float = Field(1.0, gt=0, description="The gradient is clipped to this norm")
    max_importance_weight: float = Field(2.0, ge=1, description="Each token's importance weight is capped at this")
    trust_region: float = Field(
        0.2,
        gt=0,
        le=1,
        description="Mask a token once its advantage has pushed its probability this far from the sampler's",
    )
    micro_batch_tokens: int = Field(
        4096,
        ge=1,
        description="The most tokens in one pass; a prompt counts once per response. On CPU the default is 2048",
    )
    activation_checkpointing: bool | None = Field(
        None, description="Recompute activations in the backward pass to save memory; by default on for GPUs"
    )
    compile: bool = Field(False, description="Compile the trainer's norms and MLPs with `torch.compile`")
    offload: bool = Field(True, description="Move a trainer's state to host memory while its GPU is lent to sampling")
    checkpoint_every_steps: int | None = Field(None, ge=1, description="Also write a checkpoint at this interval")
    checkpoint_every_s: float = Field(1800.0, gt=0, description="Write a checkpoint this often, and when the run stops")
    keep_checkpoints: int = Field(
        2, ge=0, description="How many checkpoints to keep; with 0, the run keeps one only until it finishes"
    )
    noise_every_steps: int = Field(1, ge=1, description="Steps between measurements of gradient noise")
    staleness_ceiling: int = Field(8, ge=0, description="No policy may set the staleness limit above this")
    seed: int = Field(0, ge=0, lt=2**31, description="The seed for the order of prompts and for sampling")
    warmup_steps: int = Field(0, ge=0, description="The learning rate rises evenly over this many first steps")
    schedule: Literal["constant", "linear", "cosine"] = Field(
        "constant", description="How the rate falls after the warm-up, by the share of the run that is done"
    )
    final_rate_share: float = Field(0.0, ge=0, le=1, description="The share of the rate at which a schedule ends")
    adam_betas: list[Annotated[float, Field(ge=0, lt=1)]] = Field(
        [0.9, 0.999], min_length=2, max_length=2, description="AdamW's betas"
    )
    adam_epsilon: float = Field(1e-8, ge=1e-18, le=1, description="AdamW's epsilon")
    keep_best: bool = Field(True, description="Keep the model with the best held-out reward in `models/`")
    keep_model_every_steps: int | None = Field(None, ge=1, description="Also keep the model at this interval")

    @property
    def max_rate_scale(self) -> float | None:
        return scale_limit(self.learning_rate, self.max_learning_rate)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.max_learning_rate and self.learning_rate > self.max_learning_rate:
            raise ValueError(
                f"learning_rate is {self.learning_rate:g}, above max_learning_rate ({self.max_learning_rate:g}); "
                "lower the one or raise the other"
            )
        if self.schedule == "constant" and self.final_rate_share:
            raise ValueError('final_rate_share has no effect, as schedule is "constant"; choose linear or cosine')
        if (
            self.schedule != "constant"
            and self.target_reward is not None
            and not (self.steps or self.max_groups or self.max_time_s)
        ):
            raise ValueError(
                f"a {self.schedule} schedule must know where the run ends; set steps, max_groups or max_time_s"
            )
        return self


class Start(Section):
    trainers: int | None = Field(None, ge=1, description="The slots that train at the start; by default half of them")
    batch_groups: int = Field(16, ge=1, description="The starting batch size, in groups")
    max_staleness: int | None = Field(
        None, ge=0, description="The starting staleness limit, in steps; by default 4, or the ceiling if lower"
    )
    concurrency: int | None = Field(None, ge=1, description="Rollouts that a sampler runs at once; by default 32")
    episodes: int | None = Field(
        None, ge=1, description="With an environment, the episodes in flight at the start; by default three batches"
    )

    def check_against(self, limits: Limits) -> None:
        most = max(limits.slots - 1, limits.min_trainers)
        if self.trainers is not None and not limits.min_trainers <= self.trainers <= most:
            raise ValueError(
                f"start.trainers is {self.trainers}, but with {limits.slots} slots it must be from "
                f"{limits.min_trainers} to {most}; to have every slot both train and sample, use the sync policy "
                'or set lending.use = "always" in your own policy'
            )
        for key, limit in (("max_staleness", "staleness_ceiling"), ("concurrency", "max_concurrency")):
            if (value := getattr(self, key) or 0) > (highest := getattr(limits, limit)):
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
        return limits.made_workable(Knobs(self.trainers or limits.slots // 2, self.batch_groups, limit, concurrency))


class Cluster(Section):
    address: str | None = Field(None, min_length=1, description="A Ray cluster to join; by default a private one")
    device: Literal["auto", "cuda", "cpu"] = Field("auto", description="The device; auto is CUDA if there is a GPU")
    slots: int | None = Field(None, ge=1, description="How many slots to use; by default all GPUs, or 2 to 4 on CPU")
    gpus_per_slot: int = Field(
        1, ge=1, description="The GPUs in a slot, which run one tensor-parallel vLLM engine or one trainer rank each"
    )
    gpu: GpuName | None = Field(None, description="A GPU type, so that `--dry-run` can check memory without one")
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
    profile: str | None = Field(None, description="A profile's name or file, as the controller's first guess at costs")
    timeout_s: float = Field(3600.0, gt=0, description="The longest that start-up, a step or a checkpoint may take")
    hang_timeout_s: float = Field(300.0, gt=0, description="A worker that is silent for this long is replaced")
    max_recoveries: int = Field(5, ge=0, description="The run fails after more faults than this with no new step")


class Monitor(Section):
    port: int | None = Field(None, ge=1, le=65535, description="Serve `/metrics` on this port")
    host: str = Field(LOOPBACK, min_length=1, description="The address to serve on; `0.0.0.0` is every interface")
    tensorboard: bool = Field(False, description="Log the steps to `tensorboard/` in the run folder")
    wandb: str | None = Field(
        None, min_length=1, max_length=128, description="Log the steps to the Weights & Biases project of this name"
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
        if (ramp := self.algorithm.overlong_tokens or 0) > self.rollout.max_tokens:
            raise ValueError(
                f"algorithm.overlong_tokens is {ramp}; lower it to rollout.max_tokens ({self.rollout.max_tokens})"
            )
        if self.reward.function == ENVIRONMENTS_REWARD and not (self.environment and self.environment.factory):
            raise ValueError(f'reward.function is "{ENVIRONMENTS_REWARD}", but environment.factory is not set')
        if self.environment and self.eval.samples > self.environment.max_episodes:
            raise ValueError(f"eval.samples is {self.eval.samples}, above environment.max_episodes")
        return self

    def limits(self, slots: int) -> Limits:
        """The limits on the knobs for this many slots. Raises InputError if the job can't run on them."""
        if slots < (fewest := self.cluster.min_trainers):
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
        )
        try:
            self.start.check_against(limits)
        except ValueError as error:
            raise InputError(str(error)) from None
        return limits

    def setting(self, slots: int, architecture: str | None = None, device: str | None = None) -> Setting:
        """What a policy's findings are matched against. The job's `auto` values must have been resolved."""
        model, width = self.model, self.cluster.gpus_per_slot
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
    job = validated(Job, read_settings(path, overrides), str(path))
    if job.eval != Eval() and not job.eval.given:
        raise InputError(f"{path}: [eval] needs a path, or [[eval.sets]]")

    def absolute(given: str) -> str:
        return str((path.parent / Path(given).expanduser()).resolve())

    def in_file(given: str) -> str:
        file, colon, function = given.rpartition(":")
        return f"{absolute(file)}:{function}" if colon else absolute(given) if given.endswith(".py") else given

    def located(sources: Sequence[Source] | None) -> list[Source] | None:
        found = [each.model_copy(update={"path": resolve_source(each.path, path.parent)}) for each in sources or ()]
        return found or None

    model, train, profile, functions = job.model.name, job.train, job.cluster.profile, job.reward.functions
    endless = all(end is None for end in (train.steps, train.max_groups, train.max_time_s, train.target_reward))
    if environment := job.environment:
        files = {key: in_file(given) for key in ("tools", "factory") if (given := getattr(environment, key))}
        unrewarded = environment.factory and not functions and "function" not in job.reward.model_fields_set
        job = job.updated(environment=dict(files), reward={"function": ENVIRONMENTS_REWARD} if unrewarded else {})
    job = job.updated(
        model={"name": absolute(model) if model.startswith((".", "~")) or Path(absolute(model)).is_dir() else model},
        data={"path": job.data.path and resolve_source(job.data.path, path.parent), "mix": located(job.data.mix)},
        eval={"path": job.eval.path and resolve_source(job.eval.path, path.parent), "sets": located(job.eval.sets)},
        reward={
            "function": in_file(job.reward.function),
            "functions": functions and {name: in_file(each) for name, each in functions.items()},
        },
        algorithm={key: in_file(given) for key in ("loss", "advantage") if (given := getattr(job.algorithm, key))},
        cluster={"profile": absolute(profile) if profile and Path(absolute(profile)).is_file() else profile},
        train={"steps": DEFAULT_STEPS if endless else train.steps},
    )
    return _with_adapter(job, absolute(job.model.adapter)) if job.model.adapter else job


def _with_adapter(job: Job, folder: str) -> Job:
    adapter = read_adapter_info(folder)
    values: dict[str, object] = {"lora_rank": adapter.rank, "lora_alpha": adapter.alpha}
    for key, value in values.items():
        if (given := getattr(job.model, key)) not in (None, value):
            raise InputError(f"model.{key} is {given}, but the adapter in {folder} has {value}; remove the key")
    return job.updated(model=values | {"adapter": folder})
