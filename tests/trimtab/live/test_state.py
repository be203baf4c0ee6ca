"""What a checkpoint stores beside the tensors."""

import json
from collections import Counter
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

import trimtab.steering.control_loop
from controller.state import State
from tests.scenarios import Run, scenario
from trimtab.checkpoints.encoding import from_plain, to_plain
from trimtab.inputs.prompt_order import Position, PromptOrder


def test_a_controller_that_is_stored_after_every_step_decides_the_same(monkeypatch):
    workload = scenario(start={"trainers": 14}, target_progress=25, controller_has_profile=True)
    plain, decide = Run(workload), trimtab.steering.control_loop.decide

    def through_json(policy, seen, state):
        return decide(policy, seen, from_plain(State, json.loads(json.dumps(to_plain(state)))))

    monkeypatch.setattr(trimtab.steering.control_loop, "decide", through_json)
    assert Run(workload).decisions == plain.decisions
    assert plain.moves


def test_a_state_from_another_release_opens():
    assert from_plain(State, {"start_batch_groups": 8, "since_removed": 1}).start_batch_groups == 8


@given(st.lists(st.sampled_from(["take", "take", "train", "fail", "resume"]), max_size=200), st.booleans())
def test_every_prompt_that_fits_is_trained_or_given_up_once_an_epoch(events, shuffle):
    prompts = SimpleNamespace(fitting=lambda row: None if row == 3 else [row], prepare=len)
    source = SimpleNamespace(dataset=range(7), prompts=prompts)
    order, outstanding, ended = PromptOrder(source, 0, shuffle, Position()), [], Counter()
    for event in events:
        if event == "take":
            outstanding.append(order.take()[0])
        elif event == "resume":
            order, outstanding = PromptOrder(source, 0, shuffle, order.position(outstanding)), []
        elif outstanding:
            row, given_up = outstanding.pop(0), order.given_up
            order.scored(row) if event == "train" else order.failed(row)
            ended[row] += event == "train" or order.given_up > given_up
    position = order.position(outstanding)
    ended.update(position.owed)
    epochs = position.taken // 7
    assert ended[3] == 0
    assert all(ended[row] in (epochs, epochs + 1) for row in range(7) if row != 3)
