"""The inputs in `tests/cases`. A local tokenizer with the same markers replaces the hub's model that they name."""

import asyncio
import json
import shutil

import pytest

from tests.trimtab.commands import ROOT, records, trimtab
from trimtab.config.job import load_job
from trimtab.config.user_code.errors import RewardError
from trimtab.data.dataset import Dataset
from trimtab.episodes.rewards.pool import RewardPool
from trimtab.errors import InputError
from trimtab.live.launch import dry_run
from trimtab.preflight.preview import score_responses
from trimtab.simulation.calibration.table import curve_of_table
from trimtab.simulation.commands import simulate

CASES = ROOT / "tests/cases"
TEMPLATE = (
    "{% for tool in tools or [] %}<|im_start|>tool\n{{ tool | tojson }}<|im_end|>\n{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{{ '<think></think>' if enable_thinking is false }}{% endif %}"
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = shutil.copytree(CASES / "no-thinking-switch/model", tmp_path_factory.mktemp("chatml") / "model")
    for file in folder.glob("tokenizer*"):
        file.write_text(file.read_text().replace("<turn>", "<|im_start|>").replace("<end>", "<|im_end|>"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return f"model.name={folder}"


@pytest.fixture
def check(model, tmp_path):
    def check(case, *overrides, rows=None):
        if rows:
            (tmp_path / "rows.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
            overrides += (f"data.path={tmp_path}/rows.jsonl",)
        return dry_run(CASES / case / "job.toml", None, [model, *overrides])

    return check


def as_user(text):
    return f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize(
    "case", sorted({file.parent.name for file in CASES.glob("*/responses.jsonl")} - {"reward-always-zero"})
)
def test_each_response_gets_its_right_score(case, model):
    responses = CASES / case / "responses.jsonl"
    result = score_responses(load_job(CASES / case / "job.toml", [model]), responses, pytest.fail)
    assert result["scores"] == [line["want"] for line in records(responses)]


def test_score_gives_null_for_a_failure_and_refuses_a_row_that_isnt_there(job):
    (job.parent / "rewards.py").write_text("def score(response, answer):\n    return int(answer) / len(response)")
    (responses := job.parent / "responses.jsonl").write_text('{"row": 0, "response": "ab"}\n{"row": 1, "response": ""}')
    result = trimtab("score", job, responses, "--json")
    assert (result.status, result.json["scores"]) == (0, [3.0, None])
    assert "ZeroDivisionError" in trimtab("score", job, responses).stdout
    responses.write_text('{"row": -1, "response": "a"}')
    refused = trimtab("score", job, responses)
    assert (refused.status, "it should be 0 to 1999" in refused.stderr) == (2, True)


def test_a_prompt_that_opens_the_thinking_makes_an_unclosed_response_cut_off(model, tmp_path):
    lines = [{"row": 0, "response": text} for text in ("Perhaps 14, or", "Perhaps.</think>It is 14.")]
    (tmp_path / "responses.json").write_text(json.dumps(lines))
    job = load_job(CASES / "prefill/job.toml", [model])
    assert score_responses(job, tmp_path / "responses.json", pytest.fail)["scores"] == [0, 1]


def test_the_final_answer_is_preferred_to_the_solution(check):
    result = check("final-answer-column")
    assert (result["answer_column"], result["warnings"]) == ("final_answer", [])


def test_a_few_blank_answers_are_left_out_and_counted_but_many_are_refused(check):
    result = check("few-blank-answers")
    assert (result["rows_left_out"], "is blank in 2 of the rows" in result["warnings"][0]) == (2, True)
    half = [{"question": "1+1?", "answer": answer} for answer in ("", "2", [" "], "2")]
    with pytest.raises(InputError, match="blank in 2 of 4 rows"):
        check("few-blank-answers", rows=half)
    assert check("few-blank-answers", "data.keep_unanswered=true", rows=half)["rows_left_out"] == 0


@pytest.mark.parametrize(("parameter", "left_out"), [("solution", 1), ("ground_truth", 1), ("problem", 0)])
def test_a_trl_reward_needs_answers_under_their_other_names_too(parameter, left_out, check, tmp_path):
    (reward := tmp_path / "reward.py").write_text(
        f"def score(completions, {parameter}, **_):\n  return [len({parameter})]"
    )
    rows = [{"problem": "1+1?", "solution": answer} for answer in ("2", "", "2", "2")]
    assert check("few-blank-answers", f"reward.function={reward}", rows=rows)["rows_left_out"] == left_out


def test_a_reward_that_never_reads_the_answer_needs_none(check):
    result = check("judge-without-answers")
    assert (result["rows_left_out"], result["warnings"]) == (0, [])


def test_a_problem_split_over_columns_is_named_and_can_be_joined(check):
    (warning,) = check("split-prompt")["warnings"]
    assert "'Body'" in warning
    assert 'data.prompt_format = "{Body} {Question}"' in warning
    joined = check("split-prompt", "data.prompt_format='{Body} {question} {{x}} \\boxed{}'")
    problem = "A shed holds 30 logs, stacked in 5 equal piles. How many logs are in each pile?"
    assert (joined["rendered_prompt"], joined["warnings"]) == (as_user(problem + " {x} \\boxed{}"), [])
    braces = check("split-prompt", "data.prompt_format='{a}{b}'", rows=[{"a": "{b} {0}", "b": None, "answer": 1}])
    assert braces["first_prompt"] == "{b} {0}"
    with pytest.raises(InputError, match="did you mean 'Body'"):
        check("split-prompt", "data.prompt_format='{Bodyy}'")


def test_text_that_is_already_templated_goes_to_the_model_as_it_is(check):
    result = check("already-templated")
    assert (result["rendered_prompt"], result["warnings"]) == (text := result["first_prompt"], [])
    assert check("already-templated", "data.apply_chat_template=true")["rendered_prompt"] == as_user(text)
    assert "without data.system_prompt" in check("already-templated", "data.system_prompt=Hi")["warnings"][0]
    mention = [{"prompt": "What does <|im_start|> mean?", "answer": "1"}]
    assert check("already-templated", rows=mention)["rendered_prompt"] == as_user(mention[0]["prompt"])
    bare = check("already-templated", "data.apply_chat_template=false", rows=mention)
    assert bare["rendered_prompt"] == mention[0]["prompt"]


def test_the_template_gets_its_arguments_from_the_job_or_from_a_column(check):
    assert dry_run(CASES / "no-thinking-switch/job.toml", None, [])["rendered_prompt"].endswith("<think></think>")
    row = {"question": "5+6?", "answer": "11", "chat_template_kwargs": '{"enable_thinking": true, "typo": 1}'}
    result = check("no-thinking-switch", rows=[row])
    assert (result["rendered_prompt"], "doesn't use 'typo'" in result["warnings"][0]) == (as_user("5+6?"), True)
    with pytest.raises(InputError, match="only Trimtab may set"):
        check("no-thinking-switch", rows=[row | {"chat_template_kwargs": {"chat_template": "x"}}])


def test_a_prefill_is_continued_but_an_answer_among_messages_is_refused(check):
    result = check("prefill")
    assert result["rendered_prompt"] == as_user("Make 14 from 2, 3 and 4.") + "<think>"
    with pytest.raises(InputError, match="ends with the assistant's answer"):
        check("prefill", rows=[{"messages": result["first_prompt"], "answer": "14"}])


def test_the_template_gets_a_rows_tools_and_the_user_hears_that_nothing_runs_them(check):
    result = check("tool-rows")
    assert '"name": "calc"' in result["rendered_prompt"]
    assert result["rendered_prompt"].endswith("<think></think>")
    assert ["nothing can run them" in warning for warning in result["warnings"]] == [True]


def test_a_reward_that_gives_the_expected_answer_nothing_gets_a_warning(model):
    command = trimtab("run", CASES / "reward-always-zero/job.toml", "--dry-run", f"--set={model}")
    assert (command.status, "The expected answer itself scores 0" in command.stdout) == (0, True)
    assert "in order" not in command.stdout
    assert "| Human: What is 4+5?" in command.stdout


def test_a_fork_that_escapes_fails_its_own_group_and_no_other_gets_its_scores():
    dataset = Dataset("", [{"prompt": f"{row}="} for row in range(12)], None, None)

    async def score_all():
        pool = RewardPool(f"{CASES}/forking-reward/rewards.py", 1, 60)
        await pool.start()
        scores = await asyncio.gather(
            *(pool.score(dataset, row, [""] * 4) for row in range(12)), return_exceptions=True
        )
        await pool.stop()
        return scores

    scores = asyncio.run(score_all())
    assert isinstance(failure := scores.pop(4), RewardError)
    assert "forked: ValueError: the generated code failed" in str(failure)
    assert scores == [[row] * 4 for row in range(12) if row != 4]


def test_points_that_mark_thousands_are_read_so_or_named(tmp_path):
    def curve(text):
        (tmp_path / "table.csv").write_text(text)
        return curve_of_table(tmp_path / "table.csv", "batch", "latency_ms", None)[0]

    german = (CASES / "thousands-points/latency.csv").read_text()
    assert curve(german) == curve(german.replace(".", "").replace(",", ".").replace(";", ","))
    with pytest.raises(InputError, match=r"the point of '12\.000' in 'kv_tokens' could mark decimals or thousands"):
        curve("batch;latency_ms;kv_tokens\n8;8;12.000\n32;10;30.000\n")
    versioned = curve("batch,latency_ms,vllm\n8,12.345,0.6.1\n32,15.125,0.6.1\n")
    assert versioned == curve("batch,latency_ms\n8,12.3450\n32,15.1250\n")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("allnever", "nothing would sample"),
        ("alwaysvs", "makes all 8 slots train, but trainers.value is 3"),
        ("bigf1", r"guards.max_change_factor is 1e\+308"),
        ("bigf2", r"planner.bias_per_lag is 1e\+308"),
        ("pinmax", r"batch_groups.value is 64, above batch_groups.max \(16\)"),
        ("restart0", "batching.pool_batches is 0"),
        ("scriptpin", r"at step 3 is 4, below batch_groups.min \(32\)"),
    ],
)
def test_an_odd_policy_is_refused_by_name(name, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        simulate(
            ROOT / "examples/scenarios/steady-8.toml", [], f"{CASES}/odd-policies/{name}.toml", 0, tmp_path / "out"
        )
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        ('[max_staleness]\nmin = 2\n[batching]\npool_batches = 2\nat_update = "restart"', "of 2 has no effect"),
        ('script = [{step = 3, batch_groups = 4}]\n[batch_groups]\nmode = "pinned"\nvalue = 16', "from step 3 on"),
    ],
)
def test_a_key_that_another_overrides_gets_a_warning(text, warning, tmp_path):
    (policy := tmp_path / "policy.toml").write_text(text)
    scenario = ROOT / "examples/scenarios/steady-8.toml"
    assert warning in simulate(scenario, ["target_progress=3"], str(policy), 0, tmp_path / "out")["warnings"][0]


@pytest.mark.parametrize(
    ("row", "warning"),
    [
        ("Total,9", "a spreadsheet's total"),
        *((f'And now?,"{answer}"', f"row 1 is '{answer}'") for answer in ("12,5", "1.002,5", "(8)", "8-")),
        ('And now?,"1,250"', None),
    ],
)
def test_a_spreadsheets_habits_get_a_warning(row, warning, check, tmp_path):
    (tmp_path / "train.csv").write_text(f"question,answer\nWhat is 4 + 5?,9\n{row}\n")
    said = " ".join(check("math-last-box", f"data.path={tmp_path}/train.csv")["warnings"])
    assert warning in said if warning else "spreadsheet" not in said
