"""What goes wrong in the user's code: the errors raised beside it, and those that its callers get."""

import asyncio
import traceback
from pathlib import Path

SHOWN_FRAMES = 12
SHOWN_CHARACTERS = 2000
OURS = Path(__file__).parents[2]
STANDARD = Path(asyncio.__file__).parents[1]
NOT_THE_USERS = (
    "<",
    *(f"{OURS}/{folder}/" for folder in ("config/user_code", "episodes")),
    *(f"{STANDARD}/{folder}/" for folder in ("asyncio", "concurrent", "importlib")),
)


class BadCode(Exception):
    """A mistake in how the user's code is named or written. It is reported without a traceback."""


class Hung(BadCode):
    """A call took too long. Its thread may be stuck, so its process takes no new group."""


class RewardError(Exception):
    """A group got no scores."""


class RewardDeclined(RewardError):
    """A TRL reward returned None: it works, but has no score for this group."""


class EnvironmentFailed(RewardError):
    """A group's environment raised, hung, crashed or answered with nonsense."""


class EpisodesLost(EnvironmentFailed):
    """A group was lost with a process that it shared, so it may not be at fault."""


class PromptTooLong(EnvironmentFailed):
    """The prompt is too long with its tools and its first observation, so its row is left out."""


def describe(error: BaseException) -> str:
    """Format an error with the traceback frames of the user's code, innermost first."""
    if isinstance(error, BadCode | RewardError):
        return str(error)
    frames = [each for each in traceback.extract_tb(error.__traceback__) if not each.filename.startswith(NOT_THE_USERS)]
    if len(frames) > SHOWN_FRAMES:
        del frames[SHOWN_FRAMES // 2 : -SHOWN_FRAMES // 2]
    places = (f"\n  at {each.filename}, line {each.lineno}, in {each.name}: {each.line}" for each in reversed(frames))
    return f"{type(error).__name__}: {str(error)[:SHOWN_CHARACTERS]}{''.join(places)}"
