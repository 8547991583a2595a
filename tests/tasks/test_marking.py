import json
from fractions import Fraction

import pytest

from lhts_hf.answers.choices import read_letter, read_truth
from lhts_hf.answers.numbers import plain_value, read_number
from lhts_hf.tasks.options import QuestionOptions
from lhts_hf.tasks.task import Task

COLOURS = ["red", "dark blue", "blue", "green"]


@pytest.fixture
def task(tmp_path):
    def read(*rows, **options):
        path = tmp_path / ("quiz.csv" if isinstance(rows[0], str) else "quiz.jsonl")
        path.write_text("\n".join(row if isinstance(row, str) else json.dumps(row) for row in rows), encoding="utf-8")
        return Task.read(QuestionOptions(str(path), **options))

    return read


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
    ("columns", "options", "marker", "right", "wrong"),
    [
        (
            {"answer": "2 * 9 = 18\n#### 1,800"},
            {},
            "number",
            ["So $1800.00."],
            ["18", "1800.1"],
        ),
        ({"Answers": [1 / 3]}, {}, "number", ["1/3", "0.33333"], ["0.33", ""]),
        ({"answer": 0}, {}, "number", ["0.0"], ["none"]),
        ({"answer": False}, {}, "choice", ["No."], ["Yes", ""]),
        ({"label": 1}, {"marker": "choice"}, "choice", ["true"], ["no"]),
        ({"answer": "(B)"}, {}, "choice", ["B."], ["A"]),
        ({"answer": 1, "choices": COLOURS}, {}, "choice", ["B", "dark blue"], ["A", "blue"]),
        ({"answer": 4, "options": COLOURS}, {}, "choice", ["D"], ["C"]),
        ({"answer": "Blue", "choices": COLOURS}, {}, "choice", ["C"], ["B"]),
        ({"answerKey": "2", "choices": {"label": ["1", "2"], "text": ["x", "y"]}}, {}, "choice", ["B"], ["A"]),
        ({"answer": "b", "A": "up", "B": "down"}, {}, "choice", ["down"], ["up"]),
        ({"answers": {"text": ["The U.S.", "USA"]}}, {}, "text", ["us", " usa!"], ["In the USA", ""]),
        ({"answer": "3.5 km"}, {}, "text", ["3.5 KM."], ["35 km", "-3.5 km"]),
        ({"answer": "the"}, {}, "text", ["The"], ["", "a"]),
        ({"answer": "काम"}, {}, "text", ["काम"], ["कम"]),
        ({"answer": "Paris"}, {"marker": "contains"}, "contains", ["It is Paris.", "Paris's"], ["Parisian"]),
        ({"answer": "3"}, {"marker": "contains"}, "contains", ["It is 3."], ["13", "3.5"]),
        ({"answer": "北京"}, {"marker": "contains"}, "contains", ["首都是北京。"], ["南京"]),
        ({"answer": "So A: 7"}, {"answer_pattern": r"A: (\S+)"}, "number", ["A: 1 A: 7.0 or 9"], ["7", "A: 8"]),
        ({"answer": "\\frac{\\sqrt{2}}{2}"}, {}, "math", ["So $\\boxed{1/\\sqrt{2}}$."], ["\\boxed{\\sqrt{2}}", ""]),
    ],
)
def test_layouts_get_their_marker_and_marks(task, columns, options, marker, right, wrong):
    found = task({"question": "q", **columns}, **options)
    assert found.marker.name == marker
    assert [found.marker.judge(reply, found.questions[0]).score for reply in right + wrong] == [1] * len(right) + [
        0
    ] * len(wrong)


def test_cells_hold_lists_and_one_way_of_naming_choices_fits_every_row(task):
    found = task("Question,Choices,Answer", "a,\"['2', '1', '9']\",1", 'b,"[""5"", ""6""]",0')
    assert [question.answers for question in found.questions] == [["B"], ["A"]]
    assert task("question,answer", 'a,"[0, 1]"').questions[0].answers == ["[0, 1]"]
    with pytest.raises(ValueError, match="line 2: the answer 'pink' is none of the choices"):
        task(*({"question": a, "choices": COLOURS, "answer": a} for a in ("red", "pink")))


def test_the_users_function_gets_the_row_and_must_return_a_score(task, tmp_path):
    (tmp_path / "m.py").write_text(
        "part = lambda reply, answers, row: (row['w'], reply[0])\nnothing = lambda a, b: None"
    )
    row = {"question": "q", "answer": "a", "w": 0.25}
    found = task(row, marker=f"{tmp_path}/m.py:part")
    assert found.marker.judge("xyz", found.questions[0]) == (0.25, "x")
    with pytest.raises(ValueError, match="must return True, False or a score"):
        task(row, marker=f"{tmp_path}/m.py:nothing")


def test_prompts(task):
    rows = [{"question": q, "answer": "1", "solution": "So 1", "passage": "P", "Topic": "{t}"} for q in "aba"]

    def prompt(**options):
        found = task(*rows, **options)
        return found.prompter.row(found.questions[0]), found.prompter.stop_strings(), len(found.questions)

    assert prompt() == ({"prompt": "P\n\na"}, [], 3)
    assert prompt(template=r"{topic} {{x}} \boxed{}\n{context}")[0] == {"prompt": "{t} {x} \\boxed{}\nP"}
    shots = {"template": r"Q: {question}\nA:", "num_examples": 1, "system_prompt": "S"}
    assert prompt(**shots) == ({"prompt": "S\n\nQ: a\nA: So 1\n\nQ: b\nA:"}, ["\n\n", "\nQ:"], 1)
    row, stops, _ = prompt(**shots, chat=True)
    turns = [("system", "S"), ("user", "Q: a\nA:"), ("assistant", "So 1"), ("user", "Q: b\nA:")]
    assert ([tuple(message.values()) for message in row["messages"]], stops) == (turns, [])


def test_no_context_is_in_both_parts(task):
    found = task(*({"question": f"q{i}", "answer": "a", "context": f"c{i % 20}"} for i in range(100)))
    picking, reported = found.split(None)
    assert (len(picking), sorted(picking + reported)) == (30, list(range(100)))
    assert not {i % 20 for i in picking} & {i % 20 for i in reported}
    assert task(*({"question": f"q{i}", "answer": "a"} for i in range(49))).split(None)[0] == []
