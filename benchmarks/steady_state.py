"""The simulator at steady state: `python -m benchmarks.steady_state`.

It is set against the closed form; then asynchronous against synchronous RL, and pools against plain batches.
"""

from statistics import fmean
from typing import Any

from benchmarks.command_line import run_command
from benchmarks.runs import colocated_policy
from benchmarks.tables import print_table
from controller.knobs import Knobs
from controller.model.pipeline import predict
from controller.model.search import settings_of
from controller.observation import Observation
from trimtab.simulation.baselines import Fixed
from trimtab.simulation.planning.outlook import layouts, stretches_of
from trimtab.simulation.planning.plan import best_fixed
from trimtab.simulation.scenario import Scenario, scenario_from
from trimtab.simulation.simulate import simulate

POOL_MODES: list[tuple[str, int, dict[str, Any]]] = [
    ("plain", 0, {}),
    ("partial", 7, {"pool_batches": 8}),
    ("on-policy", 0, {"pool_batches": 8, "at_update": "restart"}),
]


def scenario_with(phase: dict[str, Any], **keys: Any) -> Scenario:
    first = {"at": 0, "prompt_tokens": 300, "response_tokens": 2000, "noise_scale_groups": 32} | phase
    return scenario_from(
        {"gpus": 64, "profile": "h100-qwen3-8b", "target_progress": 1e9, "phase": [first]} | keys, "benchmark"
    )


class Recorded(Fixed):
    """A number of steps with fixed knobs. Its figures leave out the first fifth."""

    def __init__(self, scenario: Scenario, knobs: Knobs, steps: int) -> None:
        super().__init__(scenario, 0, knobs)
        self._steps = steps
        self._observations: list[Observation] = []

    def after_step(self, observation: Observation) -> Knobs | None:
        if observation.step > self._steps / 5:
            self._observations.append(observation)
        return super().after_step(observation) if observation.step < self._steps else None

    def measure(self) -> "Recorded":
        self.run()
        return self

    @property
    def step_s(self) -> float:
        groups = sum(observation.batch.groups for observation in self._observations)
        return sum(observation.interval_s for observation in self._observations) / groups * self.knobs.batch_groups

    @property
    def lag(self) -> float:
        return fmean(observation.batch.staleness_mean for observation in self._observations)

    def share(self, state: str, slots: int) -> float:
        state_s = sum(observation.slot_s[state] for observation in self._observations)
        return state_s / slots / sum(observation.interval_s for observation in self._observations)


def agreement(gpus: int, response_tokens: int, family: str, steps: int = 250) -> list[Any]:
    """At the settings that the model thinks best, where its errors would do most harm."""
    scenario = scenario_with({"response_tokens": response_tokens}, gpus=gpus)
    stretches = stretches_of(scenario)
    knobs = best_fixed(stretches, gpus, layouts(scenario)[family])
    model = predict(stretches[0].truth.costs, stretches[0].truth.work, gpus, settings_of(knobs))
    run = Recorded(scenario, knobs, steps).measure()
    return [family, gpus, response_tokens, run.step_s / model.step_s[0] - 1, model.lag[0] - run.lag]


def against_sync(max_tokens: int, batch_groups: int) -> None:
    """The batch is fixed, as in Applied Compute's talk (Garg and Li, 2025), so step time is all that counts.

    Unlike the talk, this counts the cost of switching roles. The talk also holds the worst lag under the limit.
    """
    scenario = scenario_with({"response_tokens": 4000}, max_tokens=max_tokens)
    sync_s = min(
        Recorded(scenario, Knobs(64, batch_groups, 0, seats, 1), 15).measure().step_s for seats in (32, 64, 128)
    )
    rows = []
    for trainers in (8, 16, 20, 24, 32, 48):
        run = Recorded(scenario, Knobs(trainers, batch_groups, 8, 80), 40).measure()
        idle = run.share("starved", trainers), run.share("blocked", 64 - trainers)
        rows.append([f"{trainers}:{64 - trainers}", f"{sync_s / run.step_s:.2f}", *(f"{share:.0%}" for share in idle)])
    print(
        f"Batches of {batch_groups} groups, responses capped at {max_tokens}; a synchronous step takes {sync_s:.0f} s"
    )
    print_table(["trainers:samplers", "speed over sync", "trainers idle", "samplers idle"], rows)


def pools() -> None:
    """Length-aware batches on 8 colocated GPUs. A batch just fills the seats, as in a plain synchronous run."""
    rows = []
    for name, limit, batching in POOL_MODES:
        scenario = scenario_with({}, gpus=8, target_progress=64, start={"batch_groups": 32, "max_staleness": limit})
        summary = simulate(scenario, colocated_policy(batching), 0)
        rows.append([name, summary["bubble_ratio"], round(summary["groups"]["trained"] / summary["hours"])])
    print_table(["batching", "bubble ratio", "groups an hour"], rows)


def main() -> None:
    cases = [
        (gpus, tokens, family)
        for family in ("async", "sync", "colocated")
        for gpus in (8, 64)
        for tokens in (600, 2000, 8000)
    ]
    rows = [agreement(*case, steps=40 if case[2] == "sync" else 250) for case in cases]
    print_table(["layout", "GPUs", "response tokens", "throughput error", "lag error"], rows)
    against_sync(16384, 512)
    against_sync(16384, 128)
    pools()


if __name__ == "__main__":
    run_command(__doc__, main)
