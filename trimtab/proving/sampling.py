"""Really generates, plays and scores groups, on one engine that has every running rollout in one batch."""

from array import array
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from sampler.rollout import Rollout
from sampler.torch_engine import TorchEngine
from trimtab.config.job import Job
from trimtab.config.user_code.errors import RewardError
from trimtab.data.prompts import Prompts
from trimtab.data.reply_text import ReplyText
from trimtab.episodes.runner import Problem
from trimtab.episodes.turns import Ask
from trimtab.live.episode import Episode, finish_group
from trimtab.live.group_store import StoredGroup
from trimtab.preflight.checks import CheckedJob
from trimtab.proving.user_code import LocalRunner, UserCode


@dataclass(eq=False)
class Play:
    """A group on its way to its score."""

    group: StoredGroup
    first_turns: list["Turn"] = field(default_factory=list)
    episodes: list[Episode] = field(default_factory=list)
    running: int = 0
    """How many of its rollouts or episodes haven't ended."""
    score: Any = None
    error: RewardError | None = None


@dataclass(eq=False, slots=True)
class Turn:
    """What the engine generates in one go: a turn of an episode or, without an environment, a whole response."""

    play: Play
    rollout: Rollout
    done: bool = False
    following: "Turn | None" = None


class Sampling:
    def __init__(
        self,
        checked: CheckedJob,
        engine: TorchEngine,
        code: UserCode,
        prompts: Prompts,
        score: Callable[[StoredGroup], Awaitable[Any]],
    ) -> None:
        """`score` is called on each group as soon as it is complete, and its result becomes the play's `score`."""
        tokenizer = checked.model.tokenizer
        self.engine = engine
        engine.decode_with(tokenizer.decode)
        self._job: Job = checked.job
        self._text = ReplyText(tokenizer)
        self._code = code
        self._dataset = prompts.dataset
        self._score = score
        self._in_engine: dict[int, Turn] = {}  # by the identity of their rollouts

    def start(self, group_id: int, row: int, prompt: list[int], size: int) -> Play:
        """Make a group and its first turns, which wait for `seat`. If its environments fail, it has no turns."""
        play = Play(StoredGroup(group_id, row, {}), running=size)
        if self._job.environment:
            (rollouts,) = self._code.wait_for([self._open(play)])
        else:
            tokens = array("i", prompt)
            rollouts = [Rollout(group_id, index, tokens, self._job.rollout.max_tokens) for index in range(size)]
            play.group.finished = rollouts
        play.first_turns = [Turn(play, rollout) for rollout in rollouts]
        return play

    def seat(self, turn: Turn) -> None:
        if not turn.done:
            self._in_engine[id(turn.rollout)] = turn
            self.engine.submit(turn.rollout)

    def unseat(self, turns: Iterable[Turn]) -> None:
        """As on a real engine, they lose their KV states, which the weights of their next seat compute again."""
        self.engine.withdraw([turn.rollout for turn in turns if self._in_engine.pop(id(turn.rollout), None)])

    def drop(self, plays: Iterable[Play]) -> None:
        """Empty the engine, and close the environments of these groups."""
        self.unseat(list(self._in_engine.values()))
        self._code.wait_for(map(self._close, plays))

    def step(self) -> list[Turn]:
        """Add a token to every seated turn. Those that end are answered, or scored with their group, and returned."""
        turns = [self._in_engine.pop(id(rollout)) for rollout in self.engine.step().finished]
        for turn in turns:
            turn.done = True
            turn.rollout.text = self._text.decode(turn.rollout.tokens)
        if self._job.environment:
            self._code.wait_for(map(self._answer, turns))
        complete = []
        for turn in turns:
            if not turn.following:
                turn.play.running -= 1
                if not turn.play.running:
                    complete.append(turn.play)
        self._code.wait_for(map(self._finish, complete))
        return turns

    @property
    def _local(self) -> LocalRunner:
        assert isinstance(self._code.pool, LocalRunner)
        return self._code.pool

    async def _open(self, play: Play) -> list[Rollout]:
        group = play.group
        group.number = next(self._local.numbers)
        try:
            asks = await self._local.runner.first_asks(group.number, Problem.of(self._dataset, group.row), play.running)
        except RewardError as error:
            play.error = error
            await self._close(play)
            return []
        play.episodes = [Episode(group.id, ask.episode) for ask in asks]
        return [play.episodes[ask.episode].turn_for(ask, ask.episode, waited_s=0.0) for ask in asks]

    async def _answer(self, turn: Turn) -> None:
        play = turn.play
        rollout = turn.rollout
        assert play.group.number is not None
        if play.error:
            return
        try:
            event = await self._local.runner.take_turn(play.group.number, rollout.index, rollout.tokens.tolist())
        except RewardError as error:
            play.error = error
            return
        episode = play.episodes[rollout.index]
        episode.add(0, rollout)
        if isinstance(event, Ask):
            turn.following = Turn(play, episode.turn_for(event, rollout.index, waited_s=0.0))
        else:
            episode.end(event, waited_s=0.0)

    async def _finish(self, play: Play) -> None:
        if play.episodes and not play.error:
            finish_group(play.group, play.episodes)
        try:
            if not play.error:
                play.score = await self._score(play.group)
        except RewardError as error:
            play.error = error
        await self._close(play)

    async def _close(self, play: Play) -> None:
        if play.group.number is not None:
            await self._local.runner.close(play.group.number)
