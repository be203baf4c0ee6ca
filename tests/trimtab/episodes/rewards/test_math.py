from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trimtab.episodes.rewards.builtin import math
from trimtab.episodes.rewards.final_answer import marked_answers

GSM8K = "She sold 48/2 = <<48/2=24>>24.\n#### 72"
RIGHT = [
    ("48 + 24 = 72. She sold 72 clips.", GSM8K),
    (GSM8K, GSM8K),
    ("The answer is \\boxed{1000}", "#### 1,000"),
    ("\\boxed{0.5}", "\\frac{1}{2}"),
    ("\\boxed{0.333333}", "\\frac{1}{3}"),
    ("\\boxed{1.414214}", "\\sqrt{2}"),
    ("\\boxed{\\frac{\\sqrt2}{2}}", "\\frac{1}{\\sqrt{2}}"),
    ("\\boxed{333333.333}", "\\frac{1000000}{3}"),
    ("\\boxed{0.3}", 0.1 + 0.2),
    ("It is 12345", "12 345"),
    ("It is 1234.5", "1\u00a0234,5"),
    ("It is -3", -3),
    ("It is -3.5", "\uff0d\uff13\uff0e\uff15"),
    ("It is 0", 0),
    ("It is 72", 72.0),
    ("It is 7", "007"),
    ("It is 0.00001", 1e-05),
    ("It is 1000000000000000000000", 1e21),
    ("It is 2.4e12 watts.", "2.4 \\times 10^{12}"),
    ("\\boxed{x = 6 \\times 10^{-9}}", "6e-9"),
    ("\\boxed{50\\%}", "0.5"),
    ("\\boxed{50}", "50%"),
    ("\\boxed{90^\\circ}", "90"),
    ("\\boxed{5 \\text{ cm}}", "5 cm"),
    ("\\boxed{9.8}", "9.8 m/s^2"),
    ("\\boxed{60}", "60 mph"),
    ("\\boxed{4}", "4 (cm)"),
    ("\\boxed{0.5}", "\\frac{1}{2} cups"),
    ("\\boxed{\\frac{mgh}{2}}", "\\frac{1}{2} mgh"),
    ("\\boxed{-5}", "-$5"),
    ("\\boxed{(x+1)^2}", "$x^2+2x+1$"),
    ("\\boxed{\\{1,2\\}}", "2, 1"),
    ("\\boxed{\\text{(B)}}", "B"),
    ("\\boxed{\\text{east}}", "\\text{east}"),
    ("\\boxed{\\begin{pmatrix}0.5\\\\2\\end{pmatrix}}", "\\begin{pmatrix}1/2\\\\2\\end{pmatrix}"),
    ("\\boxed{(-\\infty, 3]}", "(-\\infty,3]"),
    ("\\boxed{1+2i}", "2i+1"),
    ("$\\boxed{2}$ and $\\boxed{5}$", "2,5"),
    ("\\boxed{5, 2}", ["2", "5"]),
    ("\\boxed{5, 2}", [2, 5]),
    ("\\boxed{[2, 5]}", [2, 5]),
    ("\\boxed{7}", [7]),
    ("\\boxed{0.5}", ["1/2", "0.5"]),
    ("\\boxed{15}", '["15"]'),
    ("\\boxed{6}", "So it is \\boxed{6}, and not $n=5$."),
    ("\\boxed{6}", "The least is $6$."),
    ("\\boxed{52}\n#### Check\nIndeed 52 / 4 = 13.", "52"),
    ("#### 1. Multiply\n13 times 4 is 52", "52"),
    ("#### 52\nThat took 3 steps.", "52"),
    ("<answer>It is 52 in all</answer>", "52"),
    ("<answer>42</answer> No: <answer> \\boxed{52} </answer>", "52"),
    ("I must use \\boxed{}. It is 52", "52"),
    ("The side is $\\boxed{6}$, and there are four.\nAnswer: 24", "24"),
    ("The side is \\boxed{6}.\n\n**Final Answer:** $\\frac{1}{2}$", "0.5"),
    ("The side is 6. Answer: the perimeter is 24 cm.", "24"),
    ("The side is \\boxed{6}. Answer: 24 cm.\nI hope that helps.", "24"),
    ("Answer: I make it **-$18** a day.", "-18"),
    ("\\boxed{-5}\nAnswer: The answer is \u22125", "-5"),
    ("Answer: The answer is \u22125", "-5"),
    ("It is \u22125", "-5"),
    ("\\boxed{\u22125}", "-5"),
    ("\\boxed{2000000}\n**Answer:** It costs 2 million dollars.", "2000000"),
    ("\\boxed{2000000}\nAnswer: 2 million", "2000000"),
    ("\\boxed{5}\n**Answer:** Five", "5"),
    ("\\boxed{18}\n\nQuestion: Tom has 3 apples. How many?\nAnswer: Tom has 3 apples.", "18"),
    ("\\boxed{B}\nAnswer: The graph with 2 peaks", "B"),
    ("\\boxed{5}", {"answer": "5 meters"}),
    ("\\boxed{18}", {"solution": "She sells 9 eggs.\n#### 18"}),
    ("<answer>\u22125 degrees</answer>", {"target": ["-5 degrees"]}),
    ("\\boxed{Nile}", "Nile"),
    ("\\boxed{\\text{Nile}}", "Nile"),
    ("\\boxed{ghm}", "mgh"),
    ("\\boxed{cba}", "abc"),
    ("\\boxed{2\\pi}\nAnswer: it is 2\\pi in all", "2\\pi"),
    ("\\boxed{A} fails.\nAnswer: B", "B"),
    ("Answer: 6\nNo, that is the side. \\boxed{24}", "24"),
    ("Answer: \\boxed{24}, from 4 sides", "24"),
    ("Answer: $\\boxed{2}$ and $\\boxed{5}$", "2,5"),
    ("\\boxed{24}\nAnswer: there are 24 apples in 3 boxes.", "24"),
    ("\\boxed{24}\nAnswer: see above", "24"),
    ("\\boxed{24}\nTo check the answer: 24 / 4 = 6", "24"),
    ("Answer:\nStep 1 is to add.\nThat makes 24", "24"),
    ("<answer>the  Nile.</answer>", {"target": ["Nile", "Iteru"]}),
    ("<answer>iteru</answer>", {"target": ["Nile", "Iteru"]}),
    ("\\boxed{\\text{New York}}", '{"target": ["New York", "NYC"]}'),
    ("It is 0.5", {"target": ["one half", "1/2"]}),
    ("\\boxed{7}", {"target": 7, "other": None}),
]
WRONG = [
    ("She sold 24 clips.", GSM8K),
    ("It is 357", "12 345"),
    ("", "5"),
    ("It is 12345678901234567891", 12345678901234567890),
    ("\\boxed{1000001}", 1000000.0),
    ("\\boxed{12345.68}", "12345.67"),
    ("\\boxed{0.33}", "\\frac{1}{3}"),
    ("\\boxed{0}", "1e-20"),
    ("\\boxed{1e-20}", "0"),
    ("\\boxed{(1, 2e-9)}", "(1, 1e-9)"),
    ("\\boxed{(2, 1)}", "(1, 2)"),
    ("\\boxed{2}", "2 xy"),
    ("\\boxed{2}", "2 mgh"),
    ("\\boxed{2}", "2(ad-bc)"),
    ("\\boxed{0.5}", "\\frac{1}{2} mgh"),
    ("\\boxed{0.5}", "\\frac{1}{2}(ad-bc)"),
    ("\\boxed{0.5}", "\\frac{1}{2} L^2"),
    ("\\boxed{\\sqrt{2} L}", "\\sqrt{2}"),
    ("\\boxed{2}", "2 \\pi"),
    ("\\boxed{5}", "5 million"),
    ("\\boxed{2}", ["2", "5"]),
    ("\\boxed{52}. No, \\boxed{42}", "52"),
    ("<think>\\boxed{52}</think>I give up.", "52"),
    ("<think>It is \\boxed{52}, unless", "52"),
    ("One might say \\boxed{24}, but I prefer the side.\nAnswer: 6", "24"),
    ("<answer>Lien</answer>", {"target": ["Nile"]}),
    ("<answer>Nile or Congo</answer>", {"target": ["Nile"]}),
    ("<think><answer>Nile</answer>", {"target": ["Nile"]}),
    ("\\boxed{-5}\nAnswer: The answer is \u22125", "5"),
    ("\\boxed{-5 degrees}", {"answer": "5 degrees"}),
    ("\\boxed{-5 degrees}", {"target": ["5 degrees"]}),
    ("\\boxed{Lien}", "Nile"),
    ("<answer>s e a t</answer>", "east"),
    ("\\boxed{seat}", "\\text{east}"),
    ("\\boxed{Lien}", {"answer": "Nile"}),
    ("\\boxed{2}", {"roots": [2, 5]}),
]


@pytest.mark.parametrize(
    ("response", "answer", "score"), [(*each, 1) for each in RIGHT] + [(*each, 0) for each in WRONG]
)
def test_a_response_scores(response, answer, score):
    assert math(response, answer) == score


@pytest.mark.parametrize(
    ("prompt", "score"),
    [
        ("user\n13 x 4?\nassistant\n<think>\nLet me see.", 0),
        ("user\n13 x 4?\nassistant\n<think>\n\n</think>\n\n", 1),
        ("user\nYou may begin with <think> if you like. 13 x 4?\nassistant\n", 1),
    ],
)
def test_only_a_prompt_that_leaves_the_thinking_open_makes_a_response_cut_off(prompt, score):
    assert math("Maybe \\boxed{52}, unless", "52", prompt) == score


@pytest.mark.parametrize("mark", ["Answer: ", "#### "])
def test_a_mark_that_is_repeated_without_end_is_no_error(mark):
    assert marked_answers(mark * 2000 + "5")[0].endswith("5")


def test_a_blank_answer_is_an_error_and_never_a_score():
    with pytest.raises(ValueError, match="can't read the answer"):
        math("5", " ")


def test_a_dict_that_says_more_than_the_answer_is_an_error_and_never_a_score():
    with pytest.raises(ValueError, match=r"can't tell what .* asks for; name one of its fields"):
        math("24", {"target": 24, "numbers": [4, 6]})


def spellings(value):
    mantissa, exponent = f"{value:e}".split("e")
    numerator, denominator = value.as_integer_ratio()
    plain = [f"{value:f}", f"{value:,f}", f"{value:e}"]
    return [*plain, f"{mantissa} \\times 10^{{{int(exponent)}}}", f"\\frac{{{numerator}}}{{{denominator}}}"]


numbers = st.builds(
    lambda digits, power: Decimal(digits).scaleb(power), st.integers(-9999, 9999).filter(bool), st.integers(-15, 12)
)
DRESSED = st.sampled_from(["{}", " {}\n", "${}$", "\\${}", "{} (apples)", "{} dollars", "{} \\text{{ kg}}"])
CELLS = st.sampled_from(
    [str, lambda text: [text], lambda text: str([text]), lambda text: f"2+2=4\n#### {text.strip()}"]
)
MARKED = st.sampled_from(["So $\\boxed{{{}}}$, in 3 steps.", "<answer>{}</answer>", "Done.\n#### {}"])
BEFORE = st.sampled_from(["", "I first got \\boxed{77777}. No.\n", "<think>Or <answer>77777</answer>?</think>"])


@given(numbers, st.data())
def test_any_form_of_the_right_value_scores_1_and_any_other_value_or_a_cut_off_0(value, data):
    def written(number):
        return data.draw(DRESSED).format(data.draw(st.sampled_from(spellings(number))))

    def response(number):
        return data.draw(BEFORE) + data.draw(MARKED).format(written(number).strip())

    answer = data.draw(CELLS)(written(value))
    assert math(response(value), answer) == 1
    assert math(response(value * data.draw(st.sampled_from([2, -1, 10, Decimal("1.001")]))), answer) == 0
    assert math(response(value) + "<think>", answer) == 0
