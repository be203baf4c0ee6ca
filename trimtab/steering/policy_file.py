"""Loads a policy by its file or its shipped name, and follows edits to it."""

from collections.abc import Callable
from pathlib import Path

from controller.knobs import KNOBS, Limits
from controller.policy import Policy
from trimtab.errors import InputError
from trimtab.inputs.settings import load_settings
from trimtab.shipped import file_or_shipped


def load_policy(given: str) -> Policy:
    return load_settings(Policy, file_or_shipped(given, "policies"))


def check_policy(policy: Policy, limits: Limits) -> None:
    """Refuse values that the job doesn't allow, instead of quietly running with others."""
    asked = [(f"{knob}.value", knob, getattr(policy, knob).value) for knob in KNOBS[:-1]]
    for move in policy.script:
        asked += [(f"script, at step {move.step}, {knob}", knob, value) for knob, value in move.values.items()]
    for key, knob, value in asked:
        lowest, highest = limits.bounds(knob)
        if value is not None and not lowest <= value <= highest:
            raise InputError(f"the policy's {key} is {value}, but this job allows {lowest} to {highest}")


class PolicyFile:
    """A live run's `policy.toml`, which the user may edit. A broken edit is reported once, and changes nothing."""

    def __init__(self, path: Path, policy: Policy, limits: Limits, say: Callable[[str], None]) -> None:
        self._path, self.policy, self.limits, self._say = path, policy, limits, say
        self._content = self._read()
        self.edited = False

    def current(self) -> Policy:
        """Return the policy for the next decision, after taking in any edit."""
        if (content := self._read()) == self._content or not content:  # an editor may be halfway through saving
            return self.policy
        self._content = content
        try:
            edited = load_settings(Policy, self._path)
            check_policy(edited, self.limits)
        except InputError as error:
            self._say(f"warning: the edit of the policy is ignored, and the old one stays: {error}")
            return self.policy
        self.policy, self.edited = edited, True
        self._say("The edited policy is now in force.")
        return edited

    def _read(self) -> bytes:
        try:
            return self._path.read_bytes()
        except OSError:
            return b""
