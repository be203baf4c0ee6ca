"""Tries the environment before any model loads, through the runner that a run uses."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from typing import Any, NamedTuple

from trimtab.config.job import ENVIRONMENTS_REWARD, Job
from trimtab.config.user_code.errors import EnvironmentFailed, RewardDeclined, RewardError
from trimtab.data.dataset import Dataset
from trimtab.data.model_files import ModelInfo
from trimtab.episodes.environments.call_forms import response_template_of
from trimtab.episodes.environments.instance import WRONG_THREAD_ERRORS, WRONG_THREAD_REMEDY
from trimtab.episodes.environments.replies import Call
from trimtab.episodes.environments.service import EnvironmentService
from trimtab.episodes.environments.turn_tokens import stop_tokens_of_turns
from trimtab.episodes.hosts.supervisor import HostPool
from trimtab.episodes.rewards.conventions import Request
from trimtab.episodes.rewards.pool import Scorer, reward_set_of, rewards_in_words
from trimtab.episodes.rewards.scoring import ScoreReply
from trimtab.episodes.runner import Offer, Problem, Rules, Runner, chat_template_of, host_settings
from trimtab.episodes.turns import Ask, End, Reply, overrides_in_words
from trimtab.errors import InputError
from trimtab.preflight.reward_trial import NONSENSE, RewardTrial, first_rows, mixed_rewards, reads_answers

PLACEHOLDERS = {"string": "trial", "integer": 1, "number": 1, "boolean": False, "array": [], "object": {}}


class EnvironmentTrial(NamedTuple):
    rules: Rules
    reward: RewardTrial
    shown: dict[str, Any]
    """What `--dry-run` shows of the first row's episode."""


class Rehearsal(Scorer):
    """A runner in this process, whose model's replies are given."""

    def __init__(self, job: Job, model: ModelInfo, rules: Rules, hosts: HostPool, arguments: list[str]) -> None:
        super().__init__()
        self.rules = rules
        self.arguments = arguments
        self._model = model
        self.runner = Runner(job, model.tokenizer, rules, hosts)
        self._opened = 0

    async def ask(self, request: Request, group: int | None = None) -> ScoreReply:
        assert group is not None
        return await self.runner.score(group, request, self.arguments)

    async def advantages(self, rewards: list[float], lengths: list[int]) -> list[float]:
        return await self.runner.advantages(rewards, lengths)

    @contextlib.asynccontextmanager
    async def episode(self, dataset: Dataset, row: int) -> AsyncIterator[tuple[int, list[int]]]:
        """Yield the number of a group of one episode, and its prompt."""
        self._opened += 1
        number = self._opened
        try:
            yield number, (await self.runner.open(number, Problem.of(dataset, row), 1))[0]
        finally:
            await self.runner.close(number)

    async def score_reply(self, dataset: Dataset, row: int, text: str) -> dict[str, Any]:
        """Play an episode that ends after one reply. Return its prompt, what the reply brought, and its reward."""
        tokenizer = self._model.tokenizer
        reply = tokenizer.encode(text, add_special_tokens=False, verbose=False) or [min(self.rules.stop_tokens)]
        if self.runner.players:
            return await self._score_agent(dataset, row, text, reply)
        async with self.episode(dataset, row) as (number, prompt):
            answer = await self.runner.answer(number, 0, reply)
            response = self.runner.text.shown(text)
            prompt_text = self.runner.text.decode(prompt, is_prompt=True)
            (reward,), _ = await self.score_in_parts(dataset, row, [response], [reply], prompt_text, number)
        observation = tokenizer.decode(answer.tokens) if answer.tokens else None
        return {"prompt": tokenizer.decode(prompt), "reply": text, "observation": observation, "reward": reward}

    async def _score_agent(self, dataset: Dataset, row: int, text: str, reply: list[int]) -> dict[str, Any]:
        """The agent gets this reply to every call. If it fails after a reply, the result has its `error`."""
        self._opened += 1
        number = self._opened
        asks: list[Ask] = []
        shown: dict[str, Any] = {"reply": text, "observation": None}
        try:
            events = await self.runner.begin(number, Problem.of(dataset, row), 1)
            while not isinstance(ending := events[-1], End):
                for ask in (each for each in events if isinstance(each, Ask)):
                    asks.append(ask)
                    await self.runner.reply(number, Reply(0, ask.segment, reply, [0.0] * len(reply), cut_off=False))
                events = await self.runner.events(number)
            prompt_text = self.runner.text.decode(asks[0].tokens, is_prompt=True)
            response = self.runner.text.shown(text)
            (reward,), _ = await self.score_in_parts(dataset, row, [response], [reply], prompt_text, number)
            shown |= {"reward": reward, "messages": ending.messages, "overridden": list(ending.overridden)}
        except EnvironmentFailed as error:
            if not asks:
                raise
            shown |= {"reward": None, "error": str(error)}
        finally:
            await self.runner.close(number)
        counts = {"calls": len(asks), "segments": 1 + max(ask.segment for ask in asks)}
        return shown | counts | {"prompt": self._model.tokenizer.decode(asks[0].tokens)}

    async def try_tools(self, dataset: Dataset, row: int) -> list[dict[str, Any]]:
        """Call each of the row's tools once, with placeholders for its required arguments."""
        tried: list[dict[str, Any]] = []
        if self.runner.players:
            return tried
        async with self.episode(dataset, row) as (number, _):
            for tool in (each["function"] for each in self.runner.offer_of(number).tools):
                parameters = tool.get("parameters", {})
                began = time.monotonic()
                arguments = {
                    name: _placeholder(parameters["properties"][name]) for name in parameters.get("required", ())
                }
                (message,), errors = await self.runner.use_tools(number, 0, [Call(tool["name"], arguments)])
                result = {"result": message["content"], "failed": bool(errors), "seconds": time.monotonic() - began}
                tried.append({"name": tool["name"], "arguments": arguments} | result)
        return tried


@contextlib.asynccontextmanager
async def rehearsal(job: Job, model: ModelInfo) -> AsyncIterator[Rehearsal]:
    hosts = HostPool(host_settings(job), 1, None)
    try:
        try:
            arguments = await hosts.start()
            offers = {
                name: Offer(**offer)
                for name, offer in (await hosts.emptiest().call(EnvironmentService.describe)).items()
            }
        except RewardError as error:
            raise InputError(f"[environment] or {rewards_in_words(job)} can't be loaded: {error}") from None
        try:
            trial = Rehearsal(job, model, rules_of(job, model, offers), hosts, arguments)
        except EnvironmentFailed as error:
            raise InputError(str(error)) from None
        try:
            yield trial
        finally:
            await trial.runner.stop()
    finally:
        await hosts.stop()


def try_environment(job: Job, model: ModelInfo, datasets: list[Dataset], calls_tools: bool) -> EnvironmentTrial:
    """Refuse an environment or a reward that fails on the first row of any dataset."""
    return asyncio.run(_try(job, model, datasets, calls_tools))


async def _try(job: Job, model: ModelInfo, datasets: list[Dataset], calls_tools: bool) -> EnvironmentTrial:
    async with rehearsal(job, model) as trial:
        needs_answers = reads_answers(trial.arguments, datasets[0])
        episodes: list[dict[str, Any]] = []
        try:
            for dataset, row, where in first_rows(datasets, needs_answers and not job.data.keep_unanswered):
                doing = f"failed when it was tried on {where}"
                episode = {"tools": await trial.try_tools(dataset, row) if calls_tools and not episodes else []}
                with contextlib.suppress(RewardDeclined):
                    episode |= await trial.score_reply(dataset, row, NONSENSE)
                episodes.append(episode)
            if reward_set_of(job).advantage:
                doing = "failed when it was tried on a group"
                size = job.rollout.group_size
                await trial.advantages(mixed_rewards(size), [job.rollout.max_tokens] * size)
        except RewardError as error:
            what = "the environment" if isinstance(error, EnvironmentFailed) else rewards_in_words(job)
            raise InputError(f"{what} {doing}: {error}") from None
    arguments = [*trial.arguments, "answer"] if needs_answers else list(trial.arguments)
    warnings = _warnings(job, trial.rules, episodes[0])
    return EnvironmentTrial(trial.rules, RewardTrial(arguments, warnings), episodes[0])


def rules_of(job: Job, model: ModelInfo, offers: dict[str, Offer]) -> Rules:
    if job.environment and job.environment.agent:
        return _rules_for_an_agent(job, model, offers)
    if job.reward.function == ENVIRONMENTS_REWARD and not all(offer.gives_reward for offer in offers.values()):
        raise InputError("the environment has neither `get_reward` nor `step`, so it needs a reward.function")
    if ENVIRONMENTS_REWARD in (job.reward.weights or ()) and not any(each.gives_reward for each in offers.values()):
        raise InputError(f"reward.weights has {ENVIRONMENTS_REWARD!r}, but the environment gives no reward")
    template = chat_template_of(job, model.tokenizer)
    roles = set()
    if any(offer.tools for offer in offers.values()):
        roles.add("tool")
    if any(offer.takes_steps for offer in offers.values()):
        roles.add("user")
    if "tool" in roles and not template.applies:
        raise InputError("tools need a chat template that shows them to the model, and this job applies none")
    stop_tokens = stop_tokens_of_turns(template, model.stop_tokens, roles)
    if "tool" in roles:
        return Rules(offers, stop_tokens, response_template_of(model.tokenizer))
    return Rules(offers, stop_tokens, getattr(model.tokenizer, "response_template", None) if template.applies else None)


def _rules_for_an_agent(job: Job, model: ModelInfo, offers: dict[str, Offer]) -> Rules:
    """Only its requests will show whether it uses tools, so a model that can't take any isn't refused yet."""
    template = chat_template_of(job, model.tokenizer)
    try:
        stop_tokens = stop_tokens_of_turns(template, model.stop_tokens, {"user", "tool"})
        return Rules(offers, stop_tokens, response_template_of(model.tokenizer))
    except InputError as error:
        stop_tokens = stop_tokens_of_turns(template, model.stop_tokens, {"user"})
        return Rules(offers, stop_tokens, getattr(model.tokenizer, "response_template", None), why_no_tools=str(error))


def _warnings(job: Job, rules: Rules, episode: dict[str, Any]) -> list[str]:
    assert job.environment
    tried = episode["tools"]
    offers = rules.offers.values()
    warnings = [overrides_in_words(episode["overridden"])] if episode.get("overridden") else []
    if "error" in episode:
        warnings.append(
            f"The agent failed on the reply {episode['reply']!r}. Each such failure costs a whole group, so have it "
            f"return a low reward instead: {episode['error']}"
        )
    if any(offer.close_looks_like_a_tool for offer in offers):
        warnings.append(
            "The environment's `close` is called when it is no longer needed. TRL would offer it to the model as a "
            "tool instead; rename it if that is what you want."
        )
    if job.environment.max_turns == 1 and any(offer.tools for offer in offers):
        warnings.append("environment.max_turns is 1, and the calls in an episode's last reply are never run.")
    warnings += [
        f"The tool {each['name']!r} answered {each['result']!r:.200}, so it may need the main thread. "
        + WRONG_THREAD_REMEDY
        for each in tried
        if any(wording in each["result"] for _, wording in WRONG_THREAD_ERRORS)
    ]
    return warnings


def _placeholder(schema: dict[str, Any]) -> Any:
    if schema.get("enum"):
        return schema["enum"][0]
    kind = schema.get("type", "string")
    return PLACEHOLDERS.get(kind if isinstance(kind, str) else kind[0], "trial")
