from collections import Counter
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from trimtab.inputs.prompt_order import Position, PromptOrder


@given(st.lists(st.sampled_from(["take", "take", "train", "fail", "resume"]), max_size=200), st.booleans())
def test_every_prompt_that_fits_is_trained_or_given_up_once_an_epoch(events, shuffle):
    prompts = SimpleNamespace(fitting=lambda row: None if row == 3 else [row], prepare=len, dataset=range(7))
    order, outstanding, ended = PromptOrder(prompts, 0, shuffle, Position()), [], Counter()
    for event in events:
        if event == "take":
            outstanding.append(order.take()[0])
        elif event == "resume":
            order, outstanding = PromptOrder(prompts, 0, shuffle, order.position(outstanding)), []
        elif outstanding:
            row, given_up = outstanding.pop(0), order.given_up
            order.scored(row) if event == "train" else order.failed(row)
            ended[row] += event == "train" or order.given_up > given_up
    position = order.position(outstanding)
    ended.update(position.owed)
    epochs = position.taken // 7
    assert ended[3] == 0
    assert all(ended[row] in (epochs, epochs + 1) for row in range(7) if row != 3)
