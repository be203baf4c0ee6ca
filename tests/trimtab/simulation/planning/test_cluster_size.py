"""`plan` chooses the slots' width and the cluster's size, for a scenario or a job."""

import json

import pytest

from tests.scenarios import Run, scenario, static
from tests.trimtab.simulation.test_commands import QWEN3_8B
from trimtab.cli import results
from trimtab.config.profile import load_profile
from trimtab.errors import InputError
from trimtab.simulation import commands
from trimtab.simulation.planning.cluster_size import Constraints, whole_plan
from trimtab.simulation.widths import widened


@pytest.mark.parametrize(("width", "published_ms"), [(4, (10.60, 17.31)), (8, (7.96, 13.28))])
def test_wider_latencies_are_near_the_published_ones(width, published_ms):
    """Qwen3-32B at batches of 8 and 64, with 1,024 tokens in and out (ai-dynamo/aiconfigurator)."""
    profile = widened(load_profile("h100-qwen3-32b"), width)
    predicted = [1e3 * profile.decode.curve()(batch, 1536.0 * batch) for batch in (8.0, 64.0)]
    assert predicted == pytest.approx(published_ms, rel=0.1)
    assert profile.sources["decode"].startswith("assumed")


def test_the_width_that_plan_chooses_is_faster_in_simulation():
    keys = {"gpus": 32, "max_tokens": 16384, "target_progress": 30}
    plan = whole_plan(scenario(**keys), Constraints(), keeps_slots=True)
    assert plan["best"]["gpus_per_slot"] == 1 < plan["fastest"]["gpus_per_slot"]
    assert plan["fastest"]["latency_assumed"]
    assert Run(scenario(gpus_per_slot=plan["fastest"]["gpus_per_slot"], **keys)).hours < Run(scenario(**keys)).hours
    with pytest.raises(InputError, match=r"can be scaled only to \[1, 2, 4, 8\]"):
        scenario(gpus_per_slot=3)


def test_a_budget_and_a_deadline_bound_the_plan_or_are_refused():
    own = scenario(gpus=64, gpus_per_slot=1)
    free = whole_plan(own, Constraints(), False)
    fastest, cheapest = free["fastest"], free["cheapest"]
    assert cheapest["gpus"] < fastest["gpus"] == 64
    budget, deadline = (fastest["gpu_hours"] + cheapest["gpu_hours"]) / 2, 1.5 * fastest["hours"]
    within = whole_plan(own, Constraints(budget_gpu_hours=budget), False)["best"]
    assert within["gpu_hours"] <= budget and within["hours"] < cheapest["hours"]
    timely = whole_plan(own, Constraints(deadline_hours=deadline), False)["cheapest"]
    assert timely["hours"] <= deadline and timely["gpu_hours"] < fastest["gpu_hours"]
    with pytest.raises(InputError, match="The fastest takes"):
        whole_plan(own, Constraints(deadline_hours=fastest["hours"] / 2), False)


def test_a_job_is_planned_beside_its_own_settings_and_lora_needs_fewer_gpus(job):
    config = job.parent / "model/config.json"
    config.write_text(
        json.dumps(json.loads(config.read_text()) | QWEN3_8B | {"head_dim": 128, "max_position_embeddings": 40960})
    )
    keys = ["cluster.gpu=A100-40GB", "rollout.max_tokens=2048", "train.steps=500", "train.max_groups=9999"]
    keys += ["model.dtype=bfloat16", "rollout.engine=auto"]
    full = commands.plan(job, keys, gpus=16)
    assert (full["yours"]["steps"], full["yours"]["batch_groups"]) == (500, 8)
    assert full["best"]["hours"] < full["yours"]["hours"]
    batches = [each["batch_groups"] for each in full["noise_range"]]
    assert batches[0] < batches[-1]
    assert all(word in results.plan(full) for word in ("yours", "cheapest", "noise scale", "--response-tokens"))
    lora = commands.plan(job, [*keys, "model.lora_rank=16"], gpus=2, response_tokens=300)
    assert lora["memory"]["min_trainers"] == 1
    with pytest.raises(InputError, match="doesn't fit"):
        commands.plan(job, keys, gpus=2)


def test_no_planned_batch_has_more_groups_than_the_data_has_prompts(job):
    data = job.parent / "train.jsonl"
    data.write_text("".join(data.read_text().splitlines(keepends=True)[:50]))
    result = commands.plan(job, [], gpus=4)
    options = [result[name] for name in ("best", "sync", "colocated", "fastest", "cheapest")] + result["noise_range"]
    assert max(option["batch_groups"] for option in options) == 50


def test_an_overlapped_sync_saves_time_and_loses_no_group_through_role_moves():
    keys = {"target_progress": 20, "start": {"trainers": 4}}
    script = [{"step": 3, "trainers": 9}, {"step": 9, "trainers": 6}]
    whole, overlapped = (static(scenario(overlap_sync=each, **keys), script=script) for each in (False, True))
    assert overlapped.hours < whole.hours
    assert (overlapped.summary["role_moves"], overlapped.summary["groups"]["dropped"]) == (2, 0)
