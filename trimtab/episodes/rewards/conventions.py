"""Builds a reward function's arguments in Trimtab's, verl's or TRL's convention, chosen by its parameter names."""

import copy
import dis
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from trimtab.config.user_code.loading import Function
from trimtab.data.columns import Row, find_column, listed
from trimtab.episodes.rewards.loading import BadReward

Arguments = dict[str, Any]

ANSWER_PARAMETERS = ("answer", "ground_truth", "solution")
AS_LIST = "content_as_list"
"""The key of a tool's message that has its result, if that was a list. TRL's rewards get it as the content."""


@dataclass(frozen=True)
class Request:
    """One prompt and its group of responses, as a `Scorer` sends them to a host."""

    source: str
    prompt: Any
    answer: Any
    row: Row
    responses: list[str]
    response_ids: list[list[int]]  # empty unless a reward takes `completion_ids`
    progress: dict[str, Any]
    prompt_text: str = ""  # empty unless a reward takes it
    logged: list[tuple[str, Any]] = field(default_factory=list)  # what the rewards have given to `log_metric`
    # With an environment, `responses` has each episode's last reply.
    conversations: list[list[dict[str, Any]]] | None = None  # also without one, if the replies have been parsed
    prompts: list[Any] | None = None  # each episode's prompt with its first observation, for TRL's rewards
    transcripts: list[str] | None = None  # only if a reward takes verl's `solution_str`
    environments: list[Any] | None = None


def _own(request: Request) -> list[Arguments]:
    # Omit a missing answer, so that `kwargs["answer"]` fails instead of comparing every response with None.
    answer = {} if request.answer is None else {"answer": request.answer}
    return [{"prompt": request.prompt, "response": text, "row": request.row} | answer for text in request.responses]


def _conversations(request: Request, lists: bool = False) -> list[list[dict[str, Any]]]:
    """With `lists`, a tool's result that was a list is one. Otherwise it is the text that the model read."""

    def shown(message: dict[str, Any]) -> dict[str, Any]:
        rest = {key: value for key, value in message.items() if key != AS_LIST}
        return rest | {"content": message[AS_LIST]} if lists and AS_LIST in message else rest

    if request.conversations:
        return [list(map(shown, messages)) for messages in request.conversations]
    return [[{"role": "assistant", "content": text}] for text in request.responses]


def _verl(request: Request) -> list[Arguments]:
    """Without a `data_source` column, that argument is `data.path`.

    `extra_info` gains the two keys that verl adds, and its `num_turns` is 2 without an environment.
    """
    row = request.row
    prefix = "extra_info."
    flattened = {name.removeprefix(prefix): value for name, value in row.items() if name.startswith(prefix)}
    extra_info = row.get("extra_info") or flattened
    shared = {"data_source": row.get("data_source") or request.source, "ground_truth": request.answer}
    infos = [extra_info] * len(request.responses)
    if isinstance(extra_info, dict):  # verl counts the prompt, and each side's turns
        replies = [sum(each["role"] == "assistant" for each in talk) for talk in _conversations(request)]
        infos = [{"rollout_reward_scores": {}} | extra_info | {"num_turns": 2 * count} for count in replies]
    texts = request.transcripts or request.responses
    return [shared | {"solution_str": text, "extra_info": info} for text, info in zip(texts, infos, strict=True)]


def _verl_batch(request: Request) -> list[Arguments]:
    calls = _verl(request)
    return [{f"{name}s": [call[name] for call in calls] for name in calls[0]}]


def _trl(request: Request) -> list[Arguments]:
    """A completion is a list of messages if the prompt is messages, and text otherwise.

    With a `response_template` the reply is parsed, so its `content` has no thinking. With an environment, `prompts` has
    the first observation.
    """
    texts = request.responses
    chat = isinstance(request.prompt, list) or request.conversations

    def log_metric(name: str, value: Any) -> None:
        request.logged.append((name, value))
        _log(name, value)

    columns = {name: [value] * len(texts) for name, value in request.row.items() if name not in TRL_RESERVED}
    return [
        columns
        | ({"environments": request.environments} if request.environments else {})
        | {
            "prompts": request.prompts or [request.prompt] * len(texts),
            "completions": _conversations(request, lists=True) if chat else texts,
            "completion_ids": request.response_ids,
            "trainer_state": SimpleNamespace(**request.progress),
            "log_extra": _log,
            "log_metric": log_metric,
        }
    ]


def _log(*values: Any, **named: Any) -> None:
    print(*values, *named.values(), flush=True)


@dataclass(frozen=True)
class Convention:
    calls: Callable[[Request], list[Arguments]]
    names: tuple[str, ...]
    batched: bool = False


TRL_RESERVED = ("prompt", "completion", "completion_ids")
OWN = Convention(_own, ("prompt", "response", "answer", "row", "prompt_text", "messages", "environment"))
VERL = Convention(_verl, ("data_source", "solution_str", "ground_truth", "extra_info"))
VERL_BATCH = Convention(_verl_batch, tuple(f"{name}s" for name in VERL.names), batched=True)
TRL = Convention(_trl, ("prompts", "completions", "completion_ids", "environments"), batched=True)


class Reward:
    def __init__(self, function: Function, name: str = "reward", weight: float = 1.0) -> None:
        self.function = function
        self.name = name
        self.weight = weight
        parameters = inspect.signature(function).parameters.values()
        named = [each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
        self._names = [each.name for each in named]
        self._required = [each.name for each in named if each.default is each.empty]
        self._takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters)
        self.convention = self._recognise()
        unknown = [name for name in self._required if name not in self.convention.names]
        if unknown and self.convention is not TRL:  # a TRL reward's other parameters name columns
            raise BadReward(
                f"it takes {unknown[0]!r}, but arguments are given by name: {', '.join(OWN.names)}; "
                f"or verl's {', '.join(VERL.names)}; or TRL's {', '.join(TRL.names)} and the data's columns"
            )

    def arguments(self) -> list[str]:
        """Lists the arguments that the function takes. The expected answer is called "answer" in every convention,
        and is listed only if the function reads it."""
        answers = ("answer",) if self.convention is TRL else ("answer", "ground_truth", "ground_truths")
        names = self._names if self.convention is TRL else [n for n in self.convention.names if n in self._names]
        unnamed = ["completion_ids"] if self.convention is TRL and self._takes_all else []
        only_if_read = {*answers, *ANSWER_PARAMETERS}
        used = [name for name in (*names, *unnamed) if name not in only_if_read or _may_read(self.function, name)]
        return ["answer" if name in answers else name for name in used]

    def calls(self, request: Request) -> list[Arguments]:
        """Returns the arguments of each call. They are copies, so a reward that edits them can't affect the next.

        Only the environments are not copied.
        """
        calls = self.convention.calls(request)
        if self.convention is TRL:
            calls[0] |= {name: _column(name, request) for name in self._required if name not in calls[0]}
        elif self.convention is OWN:  # these are given only to a function that names them
            environments = request.environments or [None] * len(calls)
            for call, messages, environment in zip(calls, _conversations(request), environments, strict=True):
                named = {"answer": request.answer, "prompt_text": request.prompt_text}
                named |= {"messages": messages, "environment": environment} if request.conversations else {}
                call |= {name: value for name, value in named.items() if name in self._names}
        taken = ({k: v for k, v in call.items() if self._takes_all or k in self._names} for call in calls)
        return [copy.deepcopy(call, {id(each): each for each in request.environments or ()}) for call in taken]

    def _recognise(self) -> Convention:
        """A TRL reward's other parameters name columns, and a column may be called `response`."""
        if "response" in self._names and not {"prompts", "completions", "completion_ids"} & set(self._required):
            return OWN
        for convention in (TRL, VERL_BATCH, VERL):
            if set(convention.names) & set(self._names):
                return convention
        return VERL if not self._names and getattr(self.function, "__name__", "") == "compute_score" else OWN


def _may_read(function: Function, parameter: str) -> bool:
    """Says whether a function's code mentions a parameter. verl's signature has the answer, used or not."""
    while isinstance(function, functools.partial):
        function = function.func
    if not inspect.isfunction(function) or hasattr(function, "__wrapped__"):
        return True
    mentioned = [each.argval for each in dis.get_instructions(function)]
    names = {name for value in mentioned for name in (value if isinstance(value, tuple) else [value])}
    return bool(names & {parameter, "locals", "vars"})


def _column(name: str, request: Request) -> list[Any]:
    """Finds the values for a TRL parameter whose name doesn't exactly match a column."""
    if column := find_column(list(request.row), [name]):
        return [request.row[column]] * len(request.responses)
    if name in ANSWER_PARAMETERS and request.answer is not None:
        return [request.answer] * len(request.responses)
    raise BadReward(f"it takes {name!r}, but the data's columns are {listed(list(request.row))}")
