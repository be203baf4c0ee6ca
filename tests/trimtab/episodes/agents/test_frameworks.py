"""The shipped agents, each on its real framework."""

import pytest

from tests.trimtab.episodes.agents.playing import LOOK, agent_job, given, played


@pytest.mark.parametrize("example", ["with_agents_sdk", "with_langgraph", "with_a_process"])
def test_a_conversation_with_calls_is_one_segment_and_a_model_that_never_answers_scores_nothing(tmp_path, example):
    scripts = [LOOK.format("a"), LOOK.format("z"), "x</turn>"], [LOOK.format("a")]
    group, _ = played(agent_job(tmp_path, f"from {example} import run"), given(*scripts), 2)
    assert [(each.reading.turns, each.breaks) for each in group.played] == [(3, ()), (5, ())]
    assert [each["content"] for each in group.played[0].messages[-3:]] == ["", "empty", "x"]
    assert [sample.reward for sample in group.samples] == [0, 0]
