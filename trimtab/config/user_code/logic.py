"""Loads the class that a policy's `logic` names."""

import json

from controller.logic import Logic
from trimtab.config.user_code.errors import describe
from trimtab.config.user_code.loading import load_named
from trimtab.errors import InputError


def load_logic(given: str, stored: str | None = None) -> Logic:
    """Run the file, and make a new object of the class. `stored` is the state that a checkpoint kept for it."""
    try:
        logic = load_named(given, "class", fresh=True)()
        if stored is not None and hasattr(logic, "load_state_dict"):
            logic.load_state_dict(json.loads(stored))
    except (Exception, SystemExit) as error:
        raise InputError(f"the policy's logic, {given}, can't be loaded: {describe(error)}") from error
    if not callable(getattr(logic, "propose", None)):
        raise InputError(f"the policy's logic, {given}, has no method `propose(observation, signals)`")
    return logic
