"""Small scenarios, and simulated runs of them with their records kept."""

from controller.policy import Policy
from trimtab.records.step_record import StepRecord
from trimtab.simulation.records import Records
from trimtab.simulation.scenario import scenario_from
from trimtab.simulation.simulate import simulate

PHASE = {"at": 0.0, "prompt_tokens": 300, "response_tokens": 1000, "noise_scale_groups": 16}
PINNED = {knob: {"mode": "pinned"} for knob in ("trainers", "batch_groups", "max_staleness", "concurrency", "lending")}


def scenario(*later_phases, first=(), **keys):
    defaults = {"gpus": 16, "profile": "h100-qwen3-8b", "max_tokens": 4096, "target_progress": 60}
    return scenario_from(defaults | {"phase": [PHASE | dict(first), *later_phases]} | keys, "test")


class Run:
    """`records` has the typed records, and `steps` and `decisions` have them as the run's files would."""

    def __init__(self, scenario, seed=0, **policy):
        self.records = Records()
        self.summary = simulate(scenario, Policy.model_validate(policy), seed, [self.records])
        self.steps = [each.to_json() for each in self.records.steps]
        self.decisions = [each.to_json() for each in self.records.decisions]
        self.hours = self.summary["hours"]
        self.changes = [each for each in self.decisions if each["before"] != each["after"]]
        self.shown = [each for each in self.decisions if each["before"] != each["after"] or each["rate_change"]]
        self.moves = [each for each in self.changes if each["before"]["trainers"] != each["after"]["trainers"]]

    def mean(self, key):
        settled = self.steps[len(self.steps) // 5 :]
        return sum(step[key] for step in settled) / len(settled)


def static(scenario, seed=0, **policy):
    return Run(scenario, seed, **(PINNED | policy))


def changed(record, **fields):
    return StepRecord(**vars(record) | fields)
