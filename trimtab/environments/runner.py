"""A runner plays the environment's side of episodes, and scores them. It runs none of the user's code itself."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from trimtab.environments.host import Host, Settings
from trimtab.environments.replies import Call, Message, ReplyParser, Schemas
from trimtab.environments.turn_tokens import TurnTokens
from trimtab.errors import InputError
from trimtab.inputs.chat_template import ChatTemplate
from trimtab.inputs.dataset import Dataset
from trimtab.inputs.messages import Prompt
from trimtab.job import Job
from trimtab.rewards.pool import recipe_of
from trimtab.user_code.errors import EnvironmentFailed, PromptTooLong, RewardError
from trimtab.user_code.supervisor import HostPool, HostProcess

READ_TRANSCRIPTS = {"solution_str", "solution_strs"}


class Offer(NamedTuple):
    """What one environment offers. It is found out once, before the run."""

    tools: Schemas
    takes_steps: bool
    gives_reward: bool
    close_looks_like_a_tool: bool


class Rules(NamedTuple):
    """All that a runner needs beside the job and the tokenizer."""

    offers: dict[str, Offer]
    stop_tokens: frozenset[int]
    response_template: dict[str, Any] | None


class Problem(NamedTuple):
    prompt: Prompt
    template_arguments: dict[str, Any]
    row: dict[str, Any]

    @classmethod
    def of(cls, dataset: Dataset, row: int) -> "Problem":
        return cls(*dataset.template_input(row), dataset.row(row))


class Answer(NamedTuple):
    """What follows a turn."""

    tokens: list[int] | None
    """The tokens up to the next reply, or None if the episode is over."""
    tool_calls: int = 0
    tool_errors: tuple[str, ...] = ()
    out_of_tokens: bool = False
    messages: list[Message] | None = None
    """Once the episode is over, all its messages after the prompt."""


@dataclass
class Conversation:
    opening: str | None
    before: str
    """The text that came just before the reply that is awaited."""
    turns: int = 0
    tokens: list[int] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)


@dataclass
class Group:
    host: HostProcess
    environment: str = ""
    template_arguments: Mapping[str, Any] = field(default_factory=dict)
    conversations: list[Conversation] = field(default_factory=list)


def host_settings(job: Job) -> Settings:
    environment = job.environment
    assert environment
    given = environment.tools, environment.factory, environment.timeout_s
    return Settings(*given, recipe_of(job), job.reward.timeout_s, environment.max_observation_tokens)


class Runner:
    """The driver names each group by a number. Whatever happens to a group that it has opened, it must `close` it."""

    def __init__(self, job: Job, tokenizer: Any, rules: Rules, hosts: HostPool) -> None:
        assert job.environment
        data, self._job, self._limits, self._offers = job.data, job, job.environment, rules.offers
        template = ChatTemplate(tokenizer, data.system_prompt, data.apply_chat_template, data.chat_template_kwargs)
        self.tokens = TurnTokens(template, rules.stop_tokens, job.environment.max_observation_tokens)
        self._parsers = {
            name: ReplyParser(tokenizer, rules.response_template, offer.tools)
            for name, offer in rules.offers.items()
            if offer.tools and rules.response_template
        }
        self._hosts, self._groups = hosts, dict[int, Group]()

    async def open(self, number: int, problem: Problem, episodes: int) -> list[list[int]]:
        """Start a group's episodes, and return their prompts."""
        group = self._groups[number] = Group(self._hosts.emptiest())
        group.host.groups.add(number)
        group.environment, observations = await group.host.call(Host.open, number, problem.row, episodes)
        offer, group.template_arguments = self._offers[group.environment], problem.template_arguments
        arguments = problem.template_arguments | ({"tools": offer.tools} if offer.tools else {})
        try:
            opening = partial(self.tokens.opening, problem.prompt, arguments, apart=offer.takes_steps)
            prompts = {each: opening(each) for each in set(observations)}
        except InputError as error:
            raise EnvironmentFailed(str(error)) from None
        if (longest := max(len(each.tokens) for each in prompts.values())) > self._job.data.max_prompt_tokens:
            raise PromptTooLong(
                f"with its tools and its first observation the prompt has {longest} tokens, which is over "
                f"data.max_prompt_tokens ({self._job.data.max_prompt_tokens})"
            )
        group.conversations = [Conversation(each, prompts[each].text) for each in observations]
        return [prompts[each].tokens for each in observations]

    async def answer(self, number: int, index: int, reply: list[int]) -> Answer:
        """Give one episode's reply to its tools or to its environment."""
        group = self._groups[number]
        talk, text = group.conversations[index], self.tokens.tokenizer.decode(reply, skip_special_tokens=True)
        parser = self._parsers.get(group.environment)
        message, calls = parser.parse(reply, talk.before) if parser else ({"role": "assistant", "content": text}, [])
        talk.turns, talk.tokens, talk.messages = talk.turns + 1, talk.tokens + reply, [*talk.messages, message]
        is_last, observed, answer = talk.turns >= self._limits.max_turns, list[Message](), Answer(None)
        if calls and not is_last:
            observed, errors = await self.use_tools(number, index, calls)
            answer = Answer(None, len(calls), errors)
        elif self.offer_of(number).takes_steps and not calls:
            observation = await group.host.call(Host.step, number, index, text)
            if observation is not None and not is_last:
                observed = [{"role": "user", "content": self.tokens.shortened(observation)}]
        if observed:
            try:
                piece = self.tokens.after(reply, observed, group.template_arguments)
            except InputError as error:
                raise EnvironmentFailed(str(error)) from None
            if len(talk.tokens) + len(piece.tokens) < self._job.rollout.max_tokens:
                talk.before, talk.tokens, talk.messages = (
                    piece.text,
                    talk.tokens + piece.tokens,
                    talk.messages + observed,
                )
                return answer._replace(tokens=piece.tokens)
        opening = [{"role": "environment", "content": talk.opening}] if talk.opening else []
        return answer._replace(out_of_tokens=bool(observed), messages=opening + talk.messages)

    async def score(self, number: int, request: dict[str, Any], arguments: list[str]) -> dict[str, Any]:
        """`request` is what a reward worker would get, and `arguments` are those that the rewards take."""
        group, decode = self._groups[number], self.tokens.tokenizer.decode
        request["conversations"] = [talk.messages for talk in group.conversations]
        if READ_TRANSCRIPTS.intersection(arguments):
            request["transcripts"] = [decode(talk.tokens, skip_special_tokens=True) for talk in group.conversations]
        return await group.host.call(Host.score_episodes, number, request, failure=RewardError)

    async def advantages(self, rewards: list[float], lengths: list[int]) -> list[float]:
        return await self._hosts.emptiest().call(Host.advantages, rewards, lengths, failure=RewardError)

    async def close(self, number: int) -> None:
        if group := self._groups.pop(number, None):
            try:
                await group.host.call(Host.close, number)
            except RewardError:
                pass  # its process has died, and its environments with it
            finally:
                self._hosts.release(group.host, number)

    def offer_of(self, number: int) -> Offer:
        return self._offers[self._groups[number].environment]

    async def use_tools(self, number: int, index: int, calls: list[Call]) -> tuple[list[Message], tuple[str, ...]]:
        sound = [{"name": call.name, "arguments": call.arguments} for call in calls if not call.fault]
        ran = iter(await self._groups[number].host.call(Host.use_tools, number, index, sound) if sound else ())
        results = [(str({"error": call.fault}), True) if call.fault else next(ran) for call in calls]
        messages = [
            {"role": "tool", "name": call.name, "content": self.tokens.shortened(text)}
            for call, (text, *_) in zip(calls, results, strict=True)
        ]
        return messages, tuple(text[:300] for text, failed, *_ in results if failed)
