"""A user's own logic in a policy, on simulated runs."""

import pytest

from controller.policy import Policy
from tests.scenarios import Run, scenario
from tests.trimtab.commands import trimtab
from trimtab.control import Controller
from trimtab.errors import InputError

START = {"trainers": 8, "batch_groups": 16, "max_staleness": 2}


@pytest.fixture
def logic(tmp_path):
    def write(body, more=""):
        (tmp_path / "mine.py").write_text(f"class Mine:\n    def propose(self, seen, signals):\n        {body}\n{more}")
        return f"{tmp_path / 'mine.py'}:Mine"

    return write


def run(logic, **policy):
    return Run(scenario(target_progress=25), logic=logic, start=START, **policy)


def test_a_proposal_is_applied_in_limited_steps_and_within_the_bounds(logic):
    made = run(logic("return {'batch_groups': 100_000, 'message': 'more'}"), batch_groups={"max": 1000})
    sizes = [each["after"]["batch_groups"] for each in made.changes]
    assert sizes[0] == 16 * Policy().guards.max_change_factor
    assert max(sizes) == 1000
    assert made.changes[0]["guard"] == "rate_limit"
    assert made.changes[0]["message"] == "more"


def test_a_pinned_knob_stays(logic):
    assert not run(logic("return {'trainers': 4}"), trainers={"mode": "pinned"}).changes


def test_logic_that_flips_every_step_does_not_make_the_knobs_flip(logic):
    made = run(logic("return {'trainers': 6 if seen.step % 2 else 10}"))
    assert not made.moves
    assert len(made.decisions) > 30


def test_a_change_that_loses_speed_is_undone(logic):
    made = run(logic("return {'trainers': 14} if seen.step > 8 else None"))
    assert "undo" in [each["reason"] for each in made.changes]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("return 1 / 0", "ZeroDivisionError('division by zero'), at line 3 of"),
        ("raise SystemExit", "SystemExit"),
        ("return {'batch': 3}", "the knobs are trainers"),
        ("return {'batch_groups': 2.5}", "whole number"),
        ("return 7", "should return None, or a dict"),
    ],
)
def test_a_fault_holds_the_knobs_and_is_reported_once(logic, body, cause):
    made = run(logic(body))
    assert not made.changes
    assert made.decisions[-1]["reason"] == "logic_failed"
    (warning,) = [each["warning"] for each in made.decisions if each["warning"]]
    assert cause in warning


def test_its_state_is_kept_with_the_controllers(logic, tmp_path):
    keeps = "    n = 0\n    def state_dict(self): return self.n\n    def load_state_dict(self, n): self.n = n\n"
    logic("self.n += 1; return {'batch_groups': 8, 'message': f'call {self.n}'}", keeps)
    (policy := tmp_path / "policy.toml").write_text("logic = 'mine.py:Mine'\n[batch_groups]\nmode = 'advise'")
    first, second = (Controller(policy, knobs={"batch_groups": 4}, quiet=True) for _ in range(2))
    for _ in range(3):
        first.step(step_s=1)
    second.load_state_dict(first.state_dict())
    assert second.step(step_s=1).message == "call 4"


def test_logic_that_cannot_be_loaded_is_refused_before_the_first_step(logic, tmp_path):
    logic("return (")
    (policy := tmp_path / "policy.toml").write_text("logic = 'mine.py:Mine'")
    with pytest.raises(InputError, match="SyntaxError"):
        Controller(policy, knobs={"batch_groups": 4})


def test_it_runs_in_simulate_and_compare(logic, tmp_path):
    logic("return {'batch_groups': 24}")
    (policy := tmp_path / "policy.toml").write_text("logic = 'mine.py:Mine'")
    (small := tmp_path / "small.toml").write_text(
        "gpus = 4\nprofile = 'h100-qwen3-8b'\nmax_tokens = 2048\ntarget_progress = 15\n"
        "[[phase]]\nat = 0.0\nprompt_tokens = 300\nresponse_tokens = 500\nnoise_scale_groups = 16"
    )
    simulated = trimtab("simulate", small, "--policy", policy, "--out", tmp_path / "run", "--json")
    assert '"reason": "logic"' in (tmp_path / "run/decisions.jsonl").read_text(), simulated.stderr
    compared = trimtab("compare", small, "--policy", policy, "--json", env={"XDG_CACHE_HOME": str(tmp_path)})
    assert compared.status == 0, compared.stderr
    assert str(simulated.json["hours"]) in compared.stdout
