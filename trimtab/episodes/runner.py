"""A runner plays the environment's side of episodes, or serves their agents, and scores them.

It runs none of the user's code itself. The driver calls `begin`, and then `events` until every episode has ended. It
answers each `Ask` with `reply`.
"""

import asyncio
from collections.abc import Awaitable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from trimtab.config.job import Job
from trimtab.config.user_code.errors import EnvironmentFailed, PromptTooLong, RewardError
from trimtab.data.chat_template import ChatTemplate
from trimtab.data.dataset import Dataset
from trimtab.data.messages import Prompt
from trimtab.data.reply_text import ReplyText
from trimtab.episodes.agents.episode import AgentEpisode, Setup
from trimtab.episodes.agents.service import AgentSettings
from trimtab.episodes.environments.replies import Call, Message, ReplyParser, Schemas
from trimtab.episodes.environments.service import EnvironmentService, EnvironmentSettings
from trimtab.episodes.environments.turn_tokens import TurnTokens
from trimtab.episodes.hosts.supervisor import HostPool, HostProcess
from trimtab.episodes.rewards.conventions import AS_LIST, Request
from trimtab.episodes.rewards.pool import reward_set_of
from trimtab.episodes.rewards.scoring import ScoreReply
from trimtab.episodes.turns import Ask, End, Event, Reply
from trimtab.errors import InputError

if TYPE_CHECKING:
    from trimtab.episodes.agents.players import Players

READ_PROMPTS = {"prompts", "completions"}
"""TRL's rewards may also take `prompts` through `**kwargs`."""
CLOSED = "its group was closed"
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
    """The model's own, and those with which its chat template ends a turn."""
    response_template: dict[str, Any] | None
    why_no_tools: str | None = None
    """Why an agent's request can't have tools, if it can't."""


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
    prompt: Prompt
    """The row's prompt with the first observation, which is `opening`."""
    opening: str | None
    before: str
    """The text that came just before the reply that is awaited."""
    turns: int = 0
    tokens: list[int] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)
    tool_calls: int = 0
    tool_errors: tuple[str, ...] = ()


@dataclass
class Group:
    host: HostProcess
    environment: str = ""
    template_arguments: Mapping[str, Any] = field(default_factory=dict)
    conversations: list[Conversation] = field(default_factory=list)
    agents: list[AgentEpisode] = field(default_factory=list)
    events: asyncio.Queue[Event | Exception] = field(default_factory=asyncio.Queue)
    """Its episodes and their limit on turns bound its size."""
    tasks: set[asyncio.Task[None]] = field(default_factory=set)

    def spawn(self, work: Awaitable[Event]) -> None:
        """The work's result, or its error, becomes an event."""

        async def report() -> None:
            try:
                self.events.put_nowait(await work)
            except Exception as error:
                self.events.put_nowait(error)

        task = asyncio.create_task(report())
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)


def chat_template_of(job: Job, tokenizer: Any) -> ChatTemplate:
    return ChatTemplate(tokenizer, job.data.system_prompt, job.data.apply_chat_template, job.data.chat_template_kwargs)


def host_settings(job: Job) -> EnvironmentSettings:
    environment = job.environment
    assert environment
    return (AgentSettings if environment.agent else EnvironmentSettings)(
        agent=environment.agent,
        tools=environment.tools,
        factory=environment.factory,
        timeout_s=environment.timeout_s,
        reward_set=reward_set_of(job),
        reward_timeout_s=job.reward.timeout_s,
        max_observation_tokens=environment.max_observation_tokens,
    )


class Runner:
    """The driver names each group by a number. Whatever happens to a group that it has opened, it must `close` it."""

    def __init__(self, job: Job, tokenizer: Any, rules: Rules, hosts: HostPool) -> None:
        assert job.environment
        self._job = job
        self._limits = job.environment
        self._offers = rules.offers
        template = chat_template_of(job, tokenizer)
        self.text = ReplyText(tokenizer)
        self.tokens = TurnTokens(template, rules.stop_tokens, job.environment.max_observation_tokens)
        self._parser = ReplyParser(template, rules.response_template) if rules.response_template else None
        self._hosts = hosts
        self._groups: dict[int, Group] = {}
        self.players = self._start_players(template, rules) if job.environment.agent else None

    async def begin(self, number: int, problem: Problem, episodes: int) -> list[Event]:
        """Start a group's episodes, and return their first events."""
        if not self.players:
            return [*await self.first_asks(number, problem, episodes)]
        group = self._new_group(number)
        await group.host.call(EnvironmentService.open, number, problem.row, episodes)
        group.agents = [AgentEpisode(index, self.players.setup, group.events.put_nowait) for index in range(episodes)]
        group.conversations = [Conversation(problem.prompt, None, "") for _ in range(episodes)]
        for index in range(episodes):
            group.spawn(self._play_agent(number, index, problem.row))
        return await self.events(number)

    async def events(self, number: int) -> list[Event]:
        """Wait for the group's next events, or raise the error by which it has failed."""
        if number not in self._groups:
            raise EnvironmentFailed(CLOSED)
        queue = self._groups[number].events
        events = []
        for event in [await queue.get(), *(queue.get_nowait() for _ in range(queue.qsize()))]:
            if isinstance(event, Exception):
                raise event
            events.append(event)
        return events

    async def reply(self, number: int, reply: Reply) -> None:
        if not (group := self._groups.get(number)):
            return
        if group.agents:
            group.agents[reply.episode].take(reply)
        else:
            group.spawn(self.take_turn(number, reply.episode, reply.tokens))

    async def first_asks(self, number: int, problem: Problem, episodes: int) -> list[Ask]:
        prompts = await self.open(number, problem, episodes)
        return [self._ask(number, index, prompt) for index, prompt in enumerate(prompts)]

    async def take_turn(self, number: int, index: int, reply: list[int]) -> Event:
        conversation = self._groups[number].conversations[index]
        answer = await self.answer(number, index, reply)
        conversation.tool_calls += answer.tool_calls
        conversation.tool_errors += answer.tool_errors
        if answer.tokens is not None:
            return self._ask(number, index, answer.tokens)
        return End(
            index, answer.messages or [], answer.out_of_tokens, conversation.tool_calls, conversation.tool_errors
        )

    async def open(self, number: int, problem: Problem, episodes: int) -> list[list[int]]:
        """Start a group's episodes, and return their prompts."""
        group = self._new_group(number)
        group.environment, observations = await group.host.call(EnvironmentService.open, number, problem.row, episodes)
        offer = self._offers[group.environment]
        group.template_arguments = problem.template_arguments
        arguments = problem.template_arguments | ({"tools": offer.tools} if offer.tools else {})
        try:
            opening = partial(self.tokens.opening, problem.prompt, arguments, apart=offer.takes_steps)
            prompts = {each: opening(each) for each in set(observations)}
        except InputError as error:
            raise EnvironmentFailed(str(error)) from None
        longest = max(len(each.tokens) for each in prompts.values())
        if longest > self._job.data.max_prompt_tokens:
            raise PromptTooLong(
                f"with its tools and its first observation the prompt has {longest} tokens, which is over "
                f"data.max_prompt_tokens ({self._job.data.max_prompt_tokens})"
            )
        extended = partial(self.tokens.extended, problem.prompt, apart=offer.takes_steps)
        group.conversations = [Conversation(extended(each), each, prompts[each].text) for each in observations]
        return [prompts[each].tokens for each in observations]

    async def answer(self, number: int, index: int, reply: list[int]) -> Answer:
        """Give one episode's reply to its tools or to its environment."""
        group = self._groups[number]
        conversation = group.conversations[index]
        message, calls = self._parsed(reply, conversation.before, self.offer_of(number).tools)
        conversation.turns += 1
        conversation.tokens += reply
        conversation.messages.append(message)
        is_last = conversation.turns >= self._limits.max_turns
        observed: list[Message] = []
        answer = Answer(None)
        if calls and not is_last:
            observed, errors = await self.use_tools(number, index, calls)
            answer = Answer(None, len(calls), errors)
        elif self.offer_of(number).takes_steps and not calls:
            observation = await group.host.call(EnvironmentService.step, number, index, self.text.decode(reply))
            if observation is not None and not is_last:
                observed = [{"role": "user", "content": self.tokens.shortened(observation)}]
        if observed:
            try:
                piece = self.tokens.after(reply, observed, group.template_arguments)
            except InputError as error:
                raise EnvironmentFailed(str(error)) from None
            if len(conversation.tokens) + len(piece.tokens) < self._job.rollout.max_tokens:
                conversation.before = piece.text
                conversation.tokens += piece.tokens
                conversation.messages += observed
                return answer._replace(tokens=piece.tokens)
        opening = [{"role": "environment", "content": conversation.opening}] if conversation.opening else []
        messages = [{key: value for key, value in each.items() if key != AS_LIST} for each in conversation.messages]
        return answer._replace(out_of_tokens=bool(observed), messages=opening + messages)

    async def score(self, number: int, request: Request, arguments: list[str]) -> ScoreReply:
        """Add the episodes' conversations to the request, and score it. `arguments` are those that the rewards take."""
        group = self._groups[number]
        request = replace(request, conversations=[conversation.messages for conversation in group.conversations])
        if group.agents and request.response_ids:  # the driver's have all the segments
            request = replace(request, response_ids=[conversation.tokens for conversation in group.conversations])
        if READ_PROMPTS.intersection(arguments):
            request = replace(request, prompts=[conversation.prompt for conversation in group.conversations])
        if READ_TRANSCRIPTS.intersection(arguments):
            request = replace(request, transcripts=[self.text.decode(each.tokens) for each in group.conversations])
        return await group.host.call(EnvironmentService.score_episodes, number, vars(request), failure=RewardError)

    async def advantages(self, rewards: list[float], lengths: list[int]) -> list[float]:
        return await self._hosts.emptiest().call(EnvironmentService.advantages, rewards, lengths, failure=RewardError)

    async def close(self, number: int) -> None:
        if group := self._groups.pop(number, None):
            group.events.put_nowait(EnvironmentFailed(CLOSED))
            for task in group.tasks:
                task.cancel()
            try:
                await group.host.call(EnvironmentService.close, number)
            except RewardError:
                pass  # its process has died, and its environments with it
            finally:
                self._hosts.release(group.host, number)

    async def stop(self) -> None:
        if self.players:
            await self.players.endpoint.stop()

    def offer_of(self, number: int) -> Offer:
        return self._offers[self._groups[number].environment]

    async def use_tools(self, number: int, index: int, calls: list[Call]) -> tuple[list[Message], tuple[str, ...]]:
        valid = [{"name": call.name, "arguments": call.arguments} for call in calls if not call.fault]
        host = self._groups[number].host
        ran = iter(await host.call(EnvironmentService.use_tools, number, index, valid) if valid else ())
        messages = []
        errors = []
        for call in calls:
            text, failed, items = (str({"error": call.fault}), True, None) if call.fault else next(ran)
            message = {"role": "tool", "name": call.name, "content": self.tokens.shortened(text)}
            messages.append(message if items is None else message | {AS_LIST: items})
            if failed:
                errors.append(text[:300])
        return messages, tuple(errors)

    def _new_group(self, number: int) -> Group:
        group = self._groups[number] = Group(self._hosts.emptiest())
        group.host.groups.add(number)
        return group

    def _ask(self, number: int, index: int, tokens: list[int]) -> Ask:
        most = self._job.rollout.max_tokens
        room = most - len(self._groups[number].conversations[index].tokens)
        return Ask(index, 0, tokens, min(room, self._limits.max_turn_tokens or most))

    def _start_players(self, template: ChatTemplate, rules: Rules) -> "Players":
        from trimtab.episodes.agents.players import Players  # only an agent needs the web server

        job = self._job
        setup = Setup(
            template=template,
            turn_tokens=self.tokens,
            text=self.text,
            parser=self._parser,
            why_no_tools=rules.why_no_tools,
            vocabulary=len(template.tokenizer),
            temperature=job.rollout.temperature,
            context_tokens=job.data.max_prompt_tokens + job.rollout.max_tokens,
            turn_max_tokens=min(job.rollout.max_tokens, self._limits.max_turn_tokens or job.rollout.max_tokens),
            max_turns=self._limits.max_turns,
        )
        return Players(job, setup)

    async def _play_agent(self, number: int, index: int, row: dict[str, Any]) -> End:
        """The rewards get the conversation that had the last reply."""
        assert self.players
        group = self._groups[number]
        episode = group.agents[index]
        end = await self.players.play(episode, group.host, number, index, row)
        last = episode.latest
        assert last
        prompt, said = last.messages[: last.opening], last.messages[last.opening :]
        group.conversations[index] = Conversation(
            prompt, None, "", tokens=last.tokens[last.prompt_tokens :], messages=said
        )
        return end

    def _parsed(self, reply: list[int], before: str, tools: Schemas) -> tuple[Message, list[Call]]:
        if self._parser is None:
            return {"role": "assistant", "content": self.text.decode(reply)}, []
        message, calls = self._parser.parse(reply, before, tools)
        return message, calls if tools else []
