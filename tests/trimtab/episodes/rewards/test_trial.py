"""The check before a run warns of a reward that can't pay for the expected answer, and of no other."""

import asyncio
import json

import pytest

from trimtab.config.job import Job
from trimtab.data.dataset import Dataset
from trimtab.preflight.reward_trial import try_reward

TARGETS = {"target": ["Nile", "the Nile"]}


@pytest.mark.parametrize(
    ("answer", "is_right", "warns"),
    [
        (TARGETS, "given in ground_truth['target']", False),
        (json.dumps(TARGETS), "given in json.loads(ground_truth)['target']", False),
        (TARGETS["target"], "given in ground_truth", False),
        ({"a": "x", "b": "y", "c": "z", "answer": "Nile"}, "given == ground_truth['answer']", False),
        ({"city": "Cairo"}, "given == json.dumps(ground_truth)", False),
        ({"target": 6, "numbers": [2, 3]}, "ground_truth and given == '2*3'", False),
        ({"inputs": ["1"], "outputs": ["2"]}, "ground_truth and 'print' in given", False),
        (TARGETS, "given == ground_truth", True),
        ({"style": "exact", "answer": "Nile"}, "given == ground_truth", True),
    ],
)
def test_an_answer_that_is_a_dict_or_a_list(tmp_path, answer, is_right, warns):
    (tmp_path / "reward.py").write_text(
        "import json\n"
        "def compute_score(solution_str, ground_truth):\n"
        "    given = solution_str.partition('<answer>')[2].removesuffix('</answer>')\n"
        f"    return float({is_right})"
    )
    sections = {"model": {"name": "m"}, "data": {"path": "d"}, "reward": {"function": f"{tmp_path}/reward.py"}}
    dataset = Dataset("", [{"prompt": "Which river?", "answer": answer}], None, None)
    warnings = asyncio.run(try_reward(Job.model_validate(sections), dataset, None, 1)).warnings
    assert ["The expected answer itself scores 0" in each for each in warnings] == [True] * warns
