from fractions import Fraction

import pytest

from lhts_hf.answers.choices import read_letter, read_truth
from lhts_hf.answers.numbers import plain_value, read_number
from lhts_hf.answers.reading import read_answers

COLOURS = ["red", "dark blue", "blue", "green"]


def test_numbers():
    expected = {
        "It is 1,000.": "1000",
        "1,234,567.50 in all": "1234567.5",
        "18.0": "18",
        "x = -3": "-3",
        "x = \u22123": "-3",
        "a loss of -$5": "-5",
        "$-5": "-5",
        "**$5**": "5",
        "- 5 apples": "5",
        "about .5": "0.5",
        "so...5": "5",
        "3/4 of it": "3/4",
        "2 1/2 cups": "5/2",
        "2\\frac{1}{2}": "5/2",
        "\\boxed{-\\dfrac{3}{4}}": "-3/4",
        "2.5e3": "2500",
        "50%": "50",
        "12 cm^2 of CO2": "12",
        "12 m^{2}": "12",
        "答案是18。": "18",
        "9 * 2 = <<9*2=18>>18\n#### 18\nSee page 4": "18",
        "#### 1. Add them\nThat is 7": "7",
        "#### Step 2\nThat is 7": "7",
        "\\boxed{\\$1{,}800} after 3 days": "1800",
        "\\boxed{5}, no, \\boxed{\\text{6 cats}} of 9": "6",
        "123456789012345678901": "123456789012345678901",
    }
    assert {text: plain_value(read_number(text)) for text in expected} == {
        text: Fraction(v) for text, v in expected.items()
    }
    assert [read_number(text) for text in ("", "none", "9" * 5000)] == [None] * 3


def test_letters():
    expected = {
        "B": "B",
        "(c)": "C",
        "b.": "B",
        "**D. green**": "D",
        "A. red is wrong, so the answer is C.": "C",
        "The correct answer is:\n\nB) dark blue": "B",
        "\\boxed{\\text{D}}": "D",
        "A is right.": "A",
        "A leaf is green.": "D",
        "I think it is dark blue": "B",
        "The answer is blue. Grass is green.": "C",
        "I would pick (D) here": "D",
        "A or B": None,
        "A. red\nB. dark blue\nC. blue": None,
        "red or green": None,
        "A hard one.": None,
        "E": None,
        "": None,
    }
    assert {text: read_letter(text, COLOURS) for text in expected} == expected


def test_yes_and_no():
    expected = {
        "Yes, there is no limit.": "yes",
        "no": "no",
        "No it is not": "no",
        "False.": "no",
        "That is not true.": "no",
        "No doubt the answer is yes": "yes",
        "There is no way to know.": None,
        "Yes or no?": None,
        "Nothing, yesterday": None,
    }
    assert {text: read_truth(text) for text in expected} == expected


@pytest.mark.parametrize(
    ("reply", "letter"),
    [
        ("We need \\boxed{q = C V}.\n\nAnswer: D", "D"),
        ("Answer: B\nWait, the answer is D.", "D"),
        ("Option A is red, which is wrong. So D.", "D"),
        ('{"answer": "D"}', "D"),
        ("We need \\boxed{q = C V}.", None),
        ("Vitamin C is no colour.", None),
        ("Let's look at option B first.", None),
        ("The answer is either A or B", None),
    ],
)
def test_a_choice_that_is_only_mentioned_is_not_chosen(reply, letter):
    assert read_letter(reply, COLOURS) == letter


def test_an_aside_after_a_result_is_not_the_answer():
    replies = [
        "3 * 6 = 18 eggs in the 3 days",
        "18 eggs (3 a day)",
        "With n = 3 we get 18",
        "2 + 1 = 3 for a total of 18",
    ]
    assert [read_number(reply) for reply in replies] == ["18"] * 4


@pytest.mark.parametrize(
    ("marker", "replies", "groups"),
    [
        ("math", ["$0.25$", "\\boxed{\\frac{1}{4}}", "1/3", "\\sqrt{1/16}"], [0, 0, 1, 0]),
        ("math", ["(x+1)^2", "x^2 + 2x + 1", "x^2 + 1"], [0, 0, 1]),
        ("number", ["0.25", "It is 1/4.", "4", "none"], [0, 0, 1, None]),
        ("text", ["C#", "c#.", "C++", "The answer is C#"], [0, 0, 1, 0]),
        ("json", ['{"a": 1, "b": 2}', '```json\n{"b":2,"a":1}\n```', '{"a": 2}', "no"], [0, 0, 1, None]),
        (None, ["So 1,000.", "1000", "7", None], [0, 0, 1, None]),
        (None, ["Yes, it is.", "yes", "No."], [0, 0, 1]),
        (lambda reply, answers: (0, len(reply)), ["ab", "cd", "e"], [0, 0, 1]),
    ],
)
def test_equal_answers_vote_together_with_no_right_answer_at_hand(marker, replies, groups):
    answers = read_answers(replies, marker)
    distinct = list(dict.fromkeys(filter(None, answers)))
    assert [answer and distinct.index(answer) for answer in answers] == groups
    assert read_answers(replies[::-1], marker) == answers[::-1]
