"""Asks a user's own logic for a proposal, in place of the planner, and checks what it answers."""

import json
import math
import traceback
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any, Protocol

from controller.decision import Change
from controller.knobs import KNOBS, Knobs
from controller.observation import Observation


class Logic(Protocol):
    """If it also has `state_dict` and `load_state_dict`, checkpoints keep that state, as JSON."""

    def propose(self, observation: Observation, signals: Mapping[str, float], /) -> Mapping[str, Any] | None:
        """Return new values for some knobs, or None to hold. The result may add `message` and `predicted_gain`.

        `signals` has the controller's running averages, by name.
        """


class BadLogic(Exception):
    pass


def proposal_of(
    logic: Logic | None, observation: Observation, signals: Mapping[str, float]
) -> tuple[Change, str | None]:
    """Return its proposal, and its state as JSON if it has any. Raise `BadLogic` for whatever goes wrong in it."""
    if logic is None:
        raise BadLogic("it was not loaded; pass it to `decide`, or use `Controller`")
    try:
        answer = logic.propose(observation, signals)
        stored = json.dumps(logic.state_dict()) if hasattr(logic, "state_dict") else None
    except (Exception, SystemExit) as error:
        *_, (frame, line) = traceback.walk_tb(error.__traceback__)
        raise BadLogic(f"it raised {error!r:.300}, at line {line} of {frame.f_code.co_filename}") from error
    return _checked({} if answer is None else answer, observation.knobs), stored


def _checked(answer: Any, now: Knobs) -> Change:
    if not isinstance(answer, Mapping):
        raise BadLogic(f"it returned {answer!r:.100}, but should return None, or a dict of knobs with their values")
    values = dict(answer)
    message = str(values.pop("message", "the policy's logic proposes this"))
    gain = values.pop("predicted_gain", None)
    if gain is not None and not (isinstance(gain, Real) and -1 < float(gain) < math.inf):
        raise BadLogic(f"its predicted_gain is {gain!r:.40}, but should be a share, such as 0.1 for 10% faster")
    for knob, value in values.items():
        if knob not in KNOBS:
            raise BadLogic(f"it proposed {knob!r:.40}, but the knobs are {', '.join(KNOBS)}")
        if not isinstance(value, Integral):
            raise BadLogic(f"it proposed {value!r:.40} for {knob}, which should be a whole number")
    target = now.changed({knob: int(value) for knob, value in values.items()})
    gain = None if gain is None else float(gain)
    return Change(target, "logic", message, predicted_gain=gain, sure_gain=gain)
