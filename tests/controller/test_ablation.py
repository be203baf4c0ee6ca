"""The table of what each rule earns."""

import pkgutil

import pytest

from benchmarks import ablation
from controller.policy import Policy


@pytest.mark.parametrize("rule", ablation.RULES)
def test_each_rule_names_its_cases_and_switches_off_something_that_exists(rule):
    cases, without = ablation.RULES[rule]
    assert set(cases) <= set(ablation.CASES)
    for name, value in without.items():
        usual = pkgutil.resolve_name(name) if name.startswith("controller.") else Policy().get(name)
        assert usual not in (None, value)


def test_a_stored_run_is_not_made_again(tmp_path, monkeypatch):
    file = tmp_path / "runs.jsonl"
    first = ablation.Results(file).of("short run", "the gate", 100)
    monkeypatch.delattr(ablation, "simulate")
    assert ablation.Results(file).of("short run", "the gate", 100) == first
