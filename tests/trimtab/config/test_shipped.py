import pytest

from controller.knobs import KNOBS
from controller.policy import Policy
from tests.scenarios import Run, scenario
from trimtab.config.job import load_job
from trimtab.config.policy_file import load_policy
from trimtab.config.profile import load_profile
from trimtab.config.shipped import shipped_folder
from trimtab.simulation.planning.plan import plan
from trimtab.simulation.scenario import load_scenario


@pytest.mark.parametrize("path", sorted(shipped_folder("examples").glob("*/job.toml")), ids=lambda p: p.parent.name)
def test_every_example_job_loads(path):
    job = load_job(path)
    assert job.limits(job.cluster.slots).slots > job.start.trainers
    assert job.data.path in (str(path.parent / name) for name in ("train.jsonl", "train.parquet"))


FREE_KNOBS = {
    "default": set(KNOBS),
    "autopilot": set(KNOBS),
    "thrifty": set(KNOBS),
    "conservative": {"trainers", "concurrency", "lending"},
    "static": set(),
    "sync": set(),
}


@pytest.mark.parametrize("name", sorted(path.stem for path in shipped_folder("policies").glob("*.toml")))
def test_every_policy_changes_only_the_knobs_that_it_promises_to(name):
    policy, free = load_policy(name), FREE_KNOBS[name]
    assert {knob for knob in KNOBS if policy.mode(knob) == "auto"} == free
    start = {"trainers": 14, "batch_groups": 4, "max_staleness": 1, "concurrency": 1}
    steps = Run(scenario(start=start, target_progress=10), **policy.model_dump()).steps
    changed = {key for key in (*KNOBS, "learning_rate") if len({step[key] for step in steps}) > 1}
    assert changed - {"learning_rate"} <= free
    assert changed >= free - {"lending"}  # a plan may have no use for lending
    assert ("learning_rate" in changed) == (name in ("default", "autopilot", "thrifty"))
    if name == "sync":
        assert {(step["samplers"], step["lending"], step["staleness_max"]) for step in steps} == {(0, 1, 0)}
    else:
        assert {knob: steps[0][knob] for knob in start} == start


def test_the_quickstart_is_under_2_mb(job):
    assert sum(path.stat().st_size for path in job.parent.rglob("*")) < 2_000_000


def test_the_default_policy_file_spells_out_the_schemas_defaults():
    text = (shipped_folder("policies") / "default.toml").read_text()
    assert load_policy("default") == Policy()
    for name, section in Policy().model_dump(exclude_none=True, exclude={"script", "format_version"}).items():
        assert f"[{name}]" in text
        assert all(f"\n{key} = " in text for key in section)


@pytest.mark.parametrize("name", sorted(path.stem for path in shipped_folder("profiles").glob("*.toml")))
def test_every_value_of_a_profile_says_where_it_is_from(name):
    profile = load_profile(name)
    assert profile.sources.keys() == profile.model_fields_set - {"format_version", "gpus_per_slot", "sources"}
    assert {source.partition(":")[0] for source in profile.sources.values()} <= {"fitted", "published", "assumed"}


@pytest.mark.parametrize("path", sorted(shipped_folder("examples").glob("scenarios/*.toml")), ids=lambda p: p.stem)
def test_every_scenario_can_be_planned(path):
    assert plan(load_scenario(path))["gain_over_sync"] > 1
