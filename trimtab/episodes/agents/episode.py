"""One episode of an agent. It decides which segment each call extends, and asks the driver for the reply.

A call extends a segment if it repeats that segment's messages and adds the user's or the tools'. Only the new messages
are then rendered, so the replies stay as they were sampled. Any other call starts a segment. The replies in its history
are only context there, so each sampled token is trained once.
"""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from trimtab.data.chat_template import ChatTemplate
from trimtab.data.reply_text import ReplyText
from trimtab.episodes.agents.calls import Chat, Completion, Refused, Sampling, can_be_sent, gist
from trimtab.episodes.environments.replies import Message, ReplyParser
from trimtab.episodes.environments.turn_tokens import TurnTokens
from trimtab.episodes.turns import Ask, End, Reply
from trimtab.errors import InputError

FULL = "context_length_exceeded"
ENDED = "episode_ended"


class Setup(NamedTuple):
    """What all the episodes of a runner share."""

    template: ChatTemplate
    turn_tokens: TurnTokens
    text: ReplyText
    parser: ReplyParser | None
    why_no_tools: str | None
    vocabulary: int
    temperature: float
    context_tokens: int
    turn_max_tokens: int
    max_turns: int


@dataclass
class Segment:
    tokens: list[int] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)
    opening: int = 0
    """How many of the messages are its prompt."""
    arguments: dict[str, Any] | None = None
    """Its template's, with the tools. A segment that came as tokens has none."""
    prompt_tokens: int = 0
    awaited: asyncio.Future[Reply] | None = None


class AgentEpisode:
    def __init__(self, index: int, setup: Setup, ask: Callable[[Ask], None]) -> None:
        self.segments: list[Segment] = []
        self.latest: Segment | None = None
        """The segment that got the last reply."""
        self.ran_out: str | None = None
        """Why the latest call was refused for one of the job's limits, if it was."""
        self._index = index
        self._setup = setup
        self._ask = ask
        self._turns = 0
        self._overridden: set[str] = set()
        self._answered_at = time.monotonic()
        self._is_over = False

    @property
    def idle_s(self) -> float:
        """For how long the agent has had no call waiting for the model."""
        return 0.0 if self._awaited() else time.monotonic() - self._answered_at

    async def chat(self, chat: Chat) -> Completion:
        setup = self._setup
        if chat.tools and setup.why_no_tools:
            raise Refused(f"this model can't be given tools: {setup.why_no_tools}")
        arguments = chat.template_arguments | ({"tools": chat.tools} if chat.tools else {})
        known = self._extended_by(chat.messages, arguments)
        segment = known or Segment(opening=len(chat.messages), arguments=arguments)
        added = chat.messages[len(segment.messages) :]
        try:
            if known:
                tokens, before = setup.turn_tokens.after(segment.tokens, added, chat.template_arguments)
            else:
                rendered = setup.template.render(added, arguments, "these messages")
                tokens, before = setup.template.encode([rendered])[0], rendered.escaped
        except InputError as error:
            raise Refused(str(error)) from None
        completion = await self.complete(segment, tokens, chat.sampling)
        message = self._message(completion.tokens, before, chat)
        segment.messages += [*added, message]
        return completion._replace(message=message)

    async def generate(self, tokens: list[int], sampling: Sampling) -> Completion:
        if max(tokens) >= self._setup.vocabulary:
            raise Refused(f"token {max(tokens)} is not among the model's {self._setup.vocabulary}")
        free = (each for each in self.segments if each.arguments is None and not each.awaited)
        prefixes = (each for each in free if tokens[: len(each.tokens)] == each.tokens)
        segment = max(prefixes, key=lambda each: len(each.tokens), default=Segment())
        added = tokens[len(segment.tokens) :]
        completion = await self.complete(segment, added, sampling)
        for role, own in (("tokens", added), ("assistant", completion.tokens)):
            segment.messages.append({"role": role, "content": self._setup.text.decode(own)})
        segment.opening = 1
        return completion

    async def complete(self, segment: Segment, tokens: list[int], sampling: Sampling) -> Completion:
        """Add tokens to a segment, which may be a new one, and wait for the model's reply."""
        setup = self._setup
        length = len(segment.tokens) + len(tokens)
        if self._is_over:
            raise Refused("this episode has ended", ENDED)
        if self._turns >= setup.max_turns:
            raise self.out_of_room(f"the episode has had its {setup.max_turns} replies (environment.max_turns)")
        if length >= setup.context_tokens:
            raise self.out_of_room(f"the conversation has {length} tokens, and {self.context_in_words}")
        if not segment.tokens:
            segment.prompt_tokens = length
            self.segments.append(segment)
        self._turns += 1
        self.ran_out = None
        self._overridden.update(sampling.overridden)
        if sampling.temperature not in (None, setup.temperature):
            self._overridden.add("temperature")
        segment.tokens += tokens
        segment.awaited = asyncio.get_running_loop().create_future()
        room = min(setup.context_tokens - length, setup.turn_max_tokens, sampling.max_tokens or setup.turn_max_tokens)
        number = next(number for number, each in enumerate(self.segments) if each is segment)
        self._ask(Ask(self._index, number, tokens, room, sampling.stop))
        reply = await segment.awaited
        segment.awaited = None
        segment.tokens += reply.tokens
        self.latest = segment
        self._answered_at = time.monotonic()
        return Completion(length, reply.tokens, reply.logprobs, reply.cut_off, {})

    def take(self, reply: Reply) -> None:
        awaited = self.segments[reply.segment].awaited
        if awaited and not awaited.done():
            awaited.set_result(reply)

    @property
    def context_in_words(self) -> str:
        most = self._setup.context_tokens
        return f"the model's maximum context length is {most} tokens (data.max_prompt_tokens + rollout.max_tokens)"

    def out_of_room(self, why: str) -> Refused:
        self.ran_out = why
        return Refused(why, FULL)

    async def end(self) -> End:
        """Take no more calls, and wait for the replies that are under way. They hold seats, and are trained on too."""
        self._is_over = True
        while awaited := self._awaited():
            await asyncio.wait(awaited)
        messages: list[Message] = []
        for number, segment in enumerate(self.segments, 1):
            if len(self.segments) > 1:
                messages.append({"role": "segment", "content": f"{number} of {len(self.segments)}"})
            messages += segment.messages
        replies = (each for segment in self.segments for each in segment.messages[segment.opening :])
        calls = sum(len(message.get("tool_calls", ())) for message in replies)
        return End(self._index, messages, bool(self.ran_out), calls, overridden=tuple(sorted(self._overridden)))

    def abort(self) -> None:
        self._is_over = True
        for awaited in self._awaited():
            if not awaited.done():
                awaited.set_exception(Refused("this episode has ended", ENDED))

    def _awaited(self) -> list[asyncio.Future[Reply]]:
        return [segment.awaited for segment in self.segments if segment.awaited]

    def _extended_by(self, messages: list[Message], arguments: dict[str, Any]) -> Segment | None:
        """The segment whose conversation these messages go on with. One that awaits a reply can't be added to."""
        last_reply = max((place for place, each in enumerate(messages) if each["role"] == "assistant"), default=-1)
        history, added = messages[: last_reply + 1], messages[last_reply + 1 :]
        if not (history and added) or any(message["role"] == "system" for message in added):
            return None
        wanted = list(map(gist, history))
        for segment in self.segments:
            is_alike = not segment.awaited and segment.arguments == arguments and len(segment.messages) == len(history)
            if is_alike and list(map(gist, segment.messages)) == wanted:
                return segment
        return None

    def _message(self, tokens: list[int], before: str, chat: Chat) -> Message:
        """A call that can't be read comes as text, as it does from an inference server."""
        setup = self._setup
        message: Message = {"role": "assistant", "content": setup.text.decode(tokens)}
        if setup.parser:
            parsed, calls = setup.parser.parse(tokens, before, chat.tools)
            if not calls or ("tool_calls" in parsed and chat.tools and chat.may_call and can_be_sent(parsed)):
                message = parsed
        for stop in chat.sampling.stop:
            message["content"] = message["content"].partition(stop)[0]
        return message
