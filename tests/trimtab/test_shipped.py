import pytest

from controller.policy import Policy
from trimtab.job import load_job
from trimtab.profile import load_profile
from trimtab.shipped import shipped_folder
from trimtab.simulation.plan import plan
from trimtab.simulation.scenario import load_scenario
from trimtab.steering.policy_file import load_policy


@pytest.mark.parametrize("path", sorted(shipped_folder("examples").glob("*/job.toml")), ids=lambda p: p.parent.name)
def test_every_example_job_loads(path):
    job = load_job(path)
    assert job.limits(job.cluster.slots).slots > job.start.trainers
    assert job.data.path == str(path.parent / "train.jsonl")


@pytest.mark.parametrize("name", sorted(path.stem for path in shipped_folder("policies").glob("*.toml")))
def test_every_policy_loads(name):
    assert load_policy(name).format_version == 1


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
