"""The controller, for a training loop of your own. Importing it brings in neither torch nor Ray.

Call `decide` once a step with what you measured, and apply the knobs in `decision.after`.
"""

from trimtab.own_packages import own_controller

with own_controller(__name__):
    from controller.control import decide
    from controller.decision import Decision
    from controller.knobs import Knobs, Limits
    from controller.observation import BatchReading, DecodeReading, Observation, SamplerReading, TrainerReading
    from controller.policy import Policy
    from controller.state import State, initial_state
    from trimtab.steering.policy_file import load_policy

__all__ = [
    "BatchReading",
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
