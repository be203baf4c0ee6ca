"""The controller, for a training loop of your own. Importing it brings in neither torch nor Ray.

`Controller` is all that most loops need; docs/steering.md shows how to use it. The other names are the layer below it.
"""

from trimtab.own_packages import own_package

with own_package("controller", __name__):
    from controller.control import decide
    from controller.decision import Decision
    from controller.knobs import Knobs, Limits
    from controller.observation import BatchReading, DecodeReading, Observation, SamplerReading, TrainerReading
    from controller.policy import Policy
    from controller.state import State, initial_state
    from trimtab.config.policy_file import load_policy
    from trimtab.integrations.own_loop.controller import Controller

__all__ = [
    "BatchReading",
    "Controller",
    "Decision",
    "DecodeReading",
    "Knobs",
    "Limits",
    "Observation",
    "Policy",
    "SamplerReading",
    "State",
    "TrainerReading",
    "decide",
    "initial_state",
    "load_policy",
]
