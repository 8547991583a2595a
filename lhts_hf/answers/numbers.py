"""Reading the number that a text gives as its answer. A part of a number or of a formula is never that number."""

import re
from decimal import Decimal
from fractions import Fraction

from .formulas import EXPRESSION, LONGEST_FORMULA, as_latex, without_markup
from .math_process import ask
from .places import declarations, settles, statements

_DECIMAL = r"(?:[1-9]\d{0,2}(?:(?:,\d\d)*,\d{3}|(?:,\d{3})+|(?: \d{3})+)|\d+)(?:\.\d+)?|\.\d+"
_PLAIN = re.compile(
    rf"(?P<sign>[-+]?)(?:(?P<whole>\d+) (?=\d{{1,2}}/\d))?(?P<top>(?:{_DECIMAL})(?:[eE][-+]?\d{{1,3}})?)"
    rf"(?: ?/ ?(?P<bottom>{_DECIMAL}))?(?P<percent> ?%)?"
)
_UNIT = re.compile(r"(?<=\d)[ /]?[cdfghlmpstA-Z]$")
_UNCLEAR = re.compile(r"-?\d+(?:[-:,./]\d+)+")  # unless it is plain: a time, a range, a date, a list, a decimal comma
_ASIDE = re.compile(r"(?: [a-z]+){0,6}? (?:in|for|after|per|out of|over|within)(?: the)?(?: last| first)? ")
_SCALES = {"hundred": 2, "thousand": 3, "k": 3, "million": 6, "billion": 9, "trillion": 12}
_MOST_PLACES = 40


def _simplified(text: str) -> str:
    """`text` without the markup and the units that hide a number, and with the words that belong to one as signs."""
    text = re.sub(r"<<[^<>]*>>|[€£¥₹]|\^\{?\\circ\}?", "", without_markup(as_latex(text)))
    text = re.sub(r"(?<![A-Za-z\\])([cmk]?m|ft|in|yd|mi|s|units?|feet|inches|meters?) ?\^\{?-?\d\}?", r"\1", text)
    text = re.sub(r"≈|\\(?:approx|[Rr]ightarrow|implies|to|therefore|q?quad)\b", "=", text)
    text = re.sub(r"(?<=\d) per ?cent\b", "%", re.sub(r"\b[Nn]egative (?=\d)", "-", text))
    scale = rf"(?<=\d)(?: (?!k)|(?=k))({'|'.join(_SCALES)})\b"
    return re.sub(scale, lambda word: f"e{_SCALES[word[1]]}", text)


def plain_value(text: str) -> Fraction | None:
    """The value of a text that is one number in digits, such as `1,000.5`, `1 1/2` or `50%`, which is 50."""
    if len(text) > 2 * LONGEST_FORMULA or not (match := _PLAIN.fullmatch(text)):
        return None
    top, bottom = (Fraction(re.sub("[, ]", "", part)) for part in (match["top"], match["bottom"] or "1"))
    if not bottom:
        return None
    value = int(match["whole"] or 0) + top / bottom
    return -value if match["sign"] == "-" else value


def _places(value: Fraction) -> int:
    """The decimal places that `value` needs. A third needs the most."""
    return next((places for places in range(_MOST_PLACES) if 10**places % value.denominator == 0), _MOST_PLACES)


def _written(formula: str) -> str | None:
    """A number in its simplest spelling. A formula stays as it is."""
    formula = formula.strip().rstrip(".")
    if len(formula) > LONGEST_FORMULA:
        return None
    bare = _UNIT.sub("", re.sub(r"^[(\[{]([^,]*)[)\]}]$", r"\1", formula))
    if (value := plain_value(bare)) is None:
        return formula
    places = _places(value)
    digits = str(value) if places == _MOST_PLACES else f"{Decimal(f'{value * 10**places}e-{places}'):f}"
    return f"{digits}%" if bare.endswith("%") else digits


def _formulas(text: str) -> list[re.Match[str]]:
    """The numbers and the formulas with digits in simplified text, without any that it denies."""
    found = (match for match in EXPRESSION.finditer(text) if re.search(r"\d|\\pi", match[0]))
    return [match for match in found if not text.endswith((" not ", "n't ", "Not "), 0, match.start())]


def _declared(text: str) -> str | None:
    for place in reversed(declarations(text)):
        content = _simplified(place.text).rpartition("=")[2]
        if found := _formulas(content):
            has_words = re.search(r"(?<![\\A-Za-z])[^\W\d]{2}", content)
            return found[0][0] if has_words and len(found) == 1 else content
    return None


def _stated(text: str) -> str | None:
    for statement in reversed(statements(text)):
        said = re.sub(r"^(?:about|approximately|exactly|therefore|[A-Za-z] ?=|=) ?", "", statement.text)
        if (found := _formulas(said)) and found[0].start() == 0 and settles(statement, said[found[0].end() :]):
            is_hedged = len(found) > 1 and said[found[0].end() : found[1].start()] in (" or ", " to ")
            is_restated = is_hedged and same_number(found[0][0], found[1][0])
            return said[: found[1].end()] if is_hedged and not is_restated else found[0][0]
    return None


def _last(text: str) -> str | None:
    """The last number. One in an aside, as in "18 eggs (3 a day)" or "= 18 eggs in 3 days", yields to an earlier."""
    if not (found := _formulas(text)):
        return None
    start = text.rfind("\n", 0, found[-1].start()) + 1
    line = re.sub(r"\((?=[^()]*[A-Za-z]{2})[^()]*\)", "", text[start:].partition("\n")[0])
    found = _formulas(line) or found
    if len(found) > 2 and re.fullmatch(" ?= ?", found[-1].string[found[-3].end() : found[-2].start()]):
        between = found[-1].string[found[-2].end() : found[-1].start()]
        if _ASIDE.fullmatch(between) and not re.search(r"\b(?:so|and|result\w*)\b", between):
            return found[-2][0]
    return found[-1][0]


def read_number(text: str) -> str | None:
    """The number that is set apart or stated as the answer, or else the last one."""
    simple = _simplified(text)
    formula = _declared(text) or _stated(simple) or _last(simple)
    return None if formula is None else _written(formula)


def only_number(text: str) -> str | None:
    """The number of a text that is nothing else, or that sets one apart."""
    found = _written(_declared(text) or _simplified(text))
    return found if found and plain_value(found) is not None else None


def expected_number(answer: str) -> str | None:
    """The number that a right answer gives, unless it gives none, or several with no working between them."""
    simple = _simplified(answer)
    is_clear = len(_formulas(simple)) == 1 or "=" in simple or _declared(answer) or _stated(simple)
    found = read_number(answer) if is_clear else None
    return found if found and _value(found) is not None else None


def _value(formula: str) -> Fraction | None:
    if (value := plain_value(formula)) is not None:
        return value
    if _UNCLEAR.fullmatch(formula) or re.search(r"[A-Za-df-z]", re.sub(r"\\[A-Za-z]+", "", formula)):
        return None
    digits = ask("value", formula)
    return Fraction(digits) if digits else None


def _is_close(first: Fraction, second: Fraction, digits: int) -> bool:
    gap = abs(first - second)
    coarse = min(first, second, key=_places)
    places = _places(coarse)
    if max(_places(first), _places(second)) >= 12 and gap <= abs(coarse) / 10**15:  # the noise of floating point
        return True
    is_precise = digits <= places < _MOST_PLACES and abs(coarse) * 10**places >= 10 ** (digits - 1)
    return gap == 0 or (is_precise and gap * 10**places < 1)


def same_number(first: str, second: str, digits: int = 4) -> bool:
    """Whether two numbers are equal, or one is the other cut to at least `digits` places. 25% is both 25 and 0.25."""
    if first == second:
        return True
    if (one := _value(first)) is None or (other := _value(second)) is None:
        return False
    shares = [value / 100 if text.endswith("%") else value for text, value in ((first, one), (second, other))]
    return _is_close(one, other, digits) or _is_close(shares[0], shares[1], digits)
