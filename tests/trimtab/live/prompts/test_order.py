from collections import Counter
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trimtab.data.dataset import Dataset
from trimtab.data.mix import Mix
from trimtab.errors import RunError
from trimtab.live.prompts.order import Position, PromptOrder
from trimtab.live.prompts.suspects import Suspects


def dataset_of(rows):
    return Dataset("", [{"prompt": "?"}] * rows, None, None)


@given(st.lists(st.sampled_from(["take", "take", "train", "fail", "resume"]), max_size=200), st.booleans())
def test_every_prompt_that_fits_is_trained_or_given_up_once_an_epoch(events, shuffle):
    prompts = SimpleNamespace(fitting=lambda row: None if row == 3 else [row], prepare=len, dataset=dataset_of(7))
    order, outstanding, ended = PromptOrder(prompts, 0, shuffle, Position(), Suspects((), print)), [], Counter()
    for event in events:
        if event == "take":
            outstanding.append(order.take()[0])
        elif event == "resume":
            order, outstanding = PromptOrder(prompts, 0, shuffle, order.position(outstanding), order.suspects), []
        elif outstanding:
            row, given_up = outstanding.pop(0), order.given_up
            order.scored(row) if event == "train" else order.failed(row)
            ended[row] += event == "train" or order.given_up > given_up
    position = order.position(outstanding)
    ended.update(position.owed)
    epochs = position.taken // 7
    assert ended[3] == 0
    assert all(ended[row] in (epochs, epochs + 1) for row in range(7) if row != 3)


@given(st.integers(0, 39), st.integers(1, 12), st.booleans())
def test_a_prompt_that_crashes_its_whole_batch_is_found_and_no_other_is_lost(poison, batch, resumes):
    prompts, said = SimpleNamespace(fitting=lambda row: [row], prepare=len, dataset=dataset_of(40)), []
    order, trained, crashes = PromptOrder(prompts, 0, True, Position(), Suspects((), said.append)), Counter(), 0
    for _ in range(200):
        if poison in (rows := [order.take()[0] for _ in range(batch)]):
            crashes += 1
            order.suspects.lost(rows)
            for row in rows:
                order.again(row)
            if resumes:
                stored = order.position([])
                order = PromptOrder(prompts, 0, True, stored, Suspects(stored.left_out, said.append, stored.losses))
        else:
            order.trained(rows)
            trained.update(rows)
    assert (crashes, order.position([]).left_out, len(said)) == (4, (poison,), 1)
    assert len(trained) == 39
    assert max(trained.values()) - min(trained.values()) <= 1


TWO_PARTS = Mix({"a": dataset_of(100), "b": dataset_of(100)})


def mix_of(fits, too_long):
    return SimpleNamespace(
        fitting=lambda row: [row] if fits(row) and row not in too_long else None,
        prepare=len,
        dataset=TWO_PARTS,
        too_long=too_long,
    )


@pytest.mark.parametrize("weights", [(1, 1), (9, 1), (1, 2)])
@pytest.mark.parametrize("between_resumes", [1, 7, 240])
@pytest.mark.parametrize("cause", ["too long", "too long once it is reset", "equal rewards"])
def test_a_mix_keeps_its_weights_when_most_of_one_source_is_left_out(weights, between_resumes, cause):
    position, trained = Position(), Counter()
    while trained.total() < 240:
        prompts = mix_of(lambda row: row < 120 or cause != "too long", set())
        order = PromptOrder(prompts, 0, True, position, Suspects((), print), weights, cause == "equal rewards")
        for _ in range(min(between_resumes, 240 - trained.total())):
            row, _ = order.take()
            if row >= 120 and cause == "too long once it is reset":
                order.leave_out_as_too_long(row)
            else:
                trained[row >= 100] += 1
                order.note(row, row >= 120, 0.0)
        position = order.position([])
    assert trained[True] == pytest.approx(240 * weights[1] / sum(weights), abs=1)


def test_without_weights_every_usable_row_is_equally_likely():
    order = PromptOrder(mix_of(lambda row: row < 120, set()), 0, True, Position(), Suspects((), print))
    assert Counter(order.take()[0] for _ in range(360)) == dict.fromkeys(range(120), 3)


def test_a_mix_goes_on_without_a_source_that_has_nothing_left_and_says_so():
    too_long, said = set(range(100, 200)), []
    order = PromptOrder(mix_of(lambda row: True, too_long), 0, True, Position(), Suspects((), said.append), [1, 1])
    assert sorted(order.take()[0] for _ in range(100)) == list(range(100))
    assert said == ["warning: every prompt of b has been left out, so the mix goes on without it"]
    too_long.update(range(100))
    with pytest.raises(RunError, match="nothing to train on"):
        order.take()
