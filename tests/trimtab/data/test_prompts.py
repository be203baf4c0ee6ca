import pytest
from transformers import AutoTokenizer

from trimtab.data.chat_template import ChatTemplate
from trimtab.data.dataset import Dataset
from trimtab.data.prompts import Prompts
from trimtab.errors import InputError

TEMPLATE = "{% for m in messages %}#{{ m.content }};{% endfor %}{{ '=' if add_generation_prompt }}"


@pytest.fixture
def tokenizer(job):
    """It makes a token of each character."""
    return AutoTokenizer.from_pretrained(job.parent / "model")


def prompts_of(texts, tokenizer, system=None, limit=1024):
    return Prompts(
        Dataset("", [{"prompt": text} for text in texts], None, None), ChatTemplate(tokenizer, system), limit
    )


def test_long_prompts_are_left_out_and_recorded_never_cut(tokenizer):
    prompts = prompts_of(["1" * length for length in (9, 10, 11, 10**6)], tokenizer, limit=10)
    prompts.check()
    assert [tokens and len(tokens) for tokens in map(prompts.fitting, range(4))] == [9, 10, None, None]
    assert prompts.too_long == {2, 3}
    with pytest.raises(InputError, match="every prompt is longer"):
        prompts_of(["12"], tokenizer, limit=1).check()


@pytest.mark.parametrize("template", [None, TEMPLATE, "{{ messages[-1].content * 3 }}"])
@pytest.mark.parametrize("system", [None, "0" * 20])
def test_the_count_is_that_of_tokenizing_every_prompt(tokenizer, template, system):
    tokenizer.chat_template = template
    prompts = prompts_of(["1" * length for length in range(1, 200)], tokenizer, system, limit=150)
    expected = sum(len(prompts.tokenize(row)) > 150 for row in range(199))
    assert prompts.count_too_long(budget_s=600) == (expected, True)


def test_rows_that_were_tokenized_ahead_give_the_same_tokens_and_the_same_errors(tokenizer):
    texts = ["12", "345", "1" * 10**6, "6789", [{"role": "user", "content": "1"}]]
    ahead, in_turn = prompts_of(texts, tokenizer, limit=3), prompts_of(texts, tokenizer, limit=3)
    for rows in ([0, 2], [3, 1], [4], []):
        ahead.prepare(rows)
        assert list(map(ahead.fitting, range(4))) == list(map(in_turn.fitting, range(4)))
    assert ahead.fitting(4) is None
    assert "row 4 holds chat messages" in ahead.unusable[4]


def test_a_row_with_a_token_that_the_model_lacks_is_left_out(tokenizer):
    tokenizer.add_tokens(["<new>"])
    dataset = Dataset("", [{"prompt": "1"}, {"prompt": "1<new>"}], None, None)
    prompts = Prompts(dataset, ChatTemplate(tokenizer), 10, vocabulary=16)
    assert [bool(prompts.fitting(row)) for row in range(2)] == [True, False]
    assert "the model has only 16 tokens" in prompts.unusable[1]


def test_templated_text_gets_the_start_token_that_the_template_would_give_it(tokenizer):
    tokenizer.add_special_tokens({"bos_token": "<s>", "additional_special_tokens": ["<user>"]})
    tokenizer.chat_template = "{{ bos_token }}<user>{{ messages[0].content }}="
    prompts = prompts_of(["12", "<user>12=", "<s><user>12="], tokenizer)
    assert [prompts.rendered(row).text for row in range(3)] == ["<s><user>12="] * 3


def test_only_prompts_that_may_be_too_long_take_time_and_then_the_count_is_an_estimate(tokenizer):
    assert prompts_of(["1"] * 10_000, tokenizer, limit=10).count_too_long(budget_s=0) == (0, True)
    assert prompts_of(["1", "1" * 20] * 5000, tokenizer, limit=10).count_too_long(budget_s=0) == (5000, False)


def test_the_chat_template_applies_where_the_model_has_one(tokenizer):
    messages = [{"role": "user", "content": "12"}]
    assert tokenizer.decode(prompts_of(["12"], tokenizer).tokenize(0)) == "12"
    with pytest.raises(InputError, match=r"row 1 .* no chat template"):
        prompts_of(["12", messages], tokenizer).check()
    tokenizer.chat_template = TEMPLATE
    for prompt in ("12", messages):
        assert tokenizer.decode(prompts_of([prompt], tokenizer, system="0").tokenize(0)) == "#0;#12;="
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert prompts_of([messages], tokenizer).tokenize(0) == expected
