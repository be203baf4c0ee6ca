"""Rewards as verl's and TRL's users write them, each run in a real worker."""

import asyncio
import textwrap

import pytest

from trimtab.config.user_code.errors import RewardDeclined, RewardError
from trimtab.data.dataset import Dataset
from trimtab.episodes.rewards.pool import RewardPool

CHAT = [{"role": "user", "content": "2+2?"}]
VERL_ROW = {"data_source": "sums", "prompt": CHAT, "reward_model": {"ground_truth": "4"}, "extra_info": {"index": 7}}
TRL_ROW = {"prompt": CHAT, "solution": "4", "completion": "unused"}
TEXT_ROW = {"Question": "2+2?", "Answer ": "4"}


@pytest.fixture
def scored(tmp_path):
    """What the reward takes, and its scores for "4" and "five", which a second group must repeat."""

    async def scenario(function, row):
        pool, dataset = RewardPool(function, hosts=1, timeout_s=60), Dataset("owner/sums", [row], None, None)
        try:
            arguments = await pool.start()
            pool.set_progress(step=5, max_steps=10, epoch=0.25)
            first, second = [await pool.score(dataset, 0, ["4", "five"], [[9], [8, 7]]) for _ in range(2)]
            assert first == second
            return arguments, first
        finally:
            await pool.stop()

    def run(source, row=TEXT_ROW, name=""):
        (tmp_path / "rewards.py").write_text(textwrap.dedent(source))
        return asyncio.run(scenario(f"{tmp_path}/rewards.py{name}", row))

    return run


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_verl(scored, kind):
    source = f"""
        def score(response): return -1

        {kind} compute_score(data_source, solution_str, ground_truth, extra_info=None, bonus=0.5, **kwargs):
            assert (data_source, kwargs, extra_info.pop("index"), extra_info["num_turns"]) == ("sums", {{}}, 7, 2)
            return {{"score": (solution_str == ground_truth) + bonus, "pred": solution_str}}
    """
    assert scored(source, VERL_ROW) == (["data_source", "solution_str", "answer", "extra_info"], [1.5, 0.5])


@pytest.mark.parametrize(
    "source",
    [
        "def compute_score(solution_str, ground_truth, method='strict'): return solution_str == ground_truth",
        "def compute_score(**given): return given['solution_str'] == '4' and given['data_source'] == 'owner/sums'",
        "def compute_score(solution_strs, ground_truths): return map(str.__eq__, solution_strs, ground_truths)",
        "def score(completions, answer, **kwargs): return [a == b for a, b in zip(completions, answer)]",
        "def score(completions, solution, question): return [a == b for a, b in zip(completions, solution)]",
        "def score(response, **kwargs): return response == kwargs['answer']",
        "import asyncio\ndef score(response): return asyncio.run(asyncio.sleep(0, response == '4'))",
    ],
)
def test_every_convention_works_on_a_plain_table(scored, source):
    assert scored(source)[1] == [1, 0]


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_trl(scored, kind):
    source = f"""
        {kind} reward(prompts, completions, completion_ids, solution, trainer_state, log_metric, **kwargs):
            assert prompts == [{CHAT}] * 2 and completion_ids == [[9], [8, 7]] and list(kwargs) == ["log_extra"]
            assert completions[0] == [{{"role": "assistant", "content": "4"}}]
            log_metric("seen", 1)
            done = trainer_state.global_step / trainer_state.max_steps
            return [(each[0]["content"] == right) + done for each, right in zip(completions, solution)]
    """
    assert scored(source, TRL_ROW, ":reward")[1] == [1.5, 0.5]


def test_a_trl_reward_may_name_a_column_that_is_called_response(scored):
    source = "def score(completions, response, **kwargs): return [a == b for a, b in zip(completions, response)]"
    assert scored(source, {"prompt": "2+2?", "response": "4"})[1] == [1, 0]


def test_a_list_of_trl_rewards_is_added_up_without_its_nones(scored):
    source = """
        class Length:
            def __call__(self, completion_ids, **kwargs): return [len(ids) for ids in completion_ids]

        async def partial(completions, **kwargs): return [10, None]

        reward_funcs = [Length(), partial]
    """
    assert scored(source, name=":reward_funcs") == (["completion_ids", "completions"], [11, 2])
    with pytest.raises(RewardDeclined, match="None"):
        scored(source, name=":partial")


def test_an_async_reward_scores_a_group_at_once_on_one_lasting_loop(scored):
    source = """
        import asyncio
        both = asyncio.Barrier(2)

        async def score(response):
            await both.wait()
            return len(response)
    """
    assert scored(source) == (["response"], [1, 4])


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("def other(response): pass", "no function 'compute_score' or 'score'; it has other"),
        ("def score(text): pass", "takes 'text', but arguments are given by name"),
        ("def score(completions, tests): pass", "takes 'tests', but the data's columns are 'Question', 'Answer '"),
        ("def score(completions): return [1]", "a list of 2"),
        ("def score(completions): return 1", "a list of 2"),
        ("def score(completions): return [1, float('nan')]", "finite"),
        ("def score(solution_str): return {'acc': 1}", "as 'score'"),
        ("def score(solution_str): return None", "returned None"),
        ("def score(response): return '1'", "finite number"),
        ("async def score(response):\n  return 1 / 0", r"ZeroDivisionError.*\n.*line 2, in score: return 1 / 0$"),
        ("async def score(response): raise SystemExit(3)", "SystemExit: 3"),
        ("import nothing_of_the_kind", "ModuleNotFoundError.*\n.*rewards.py, line 1"),
    ],
)
def test_a_bad_reward_names_the_cause(scored, source, cause):
    with pytest.raises(RewardError, match=cause) as caught:
        scored(source)
    assert not isinstance(caught.value, RewardDeclined)
