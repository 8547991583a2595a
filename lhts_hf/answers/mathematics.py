"""Reading the formula that a text gives as its answer, and comparing formulas with math-verify."""

import re

from .formulas import EXPRESSION, LONGEST_FORMULA, as_latex, without_markup
from .math_process import TOO_SLOW, ask
from .numbers import plain_value, same_number
from .places import Place, declarations, first_sentence, statements

_FORMULA = re.compile(
    r"\$\$([^$]+)\$\$|(?<![\\\d])\$((?:\\\$|[^$\n]){1,1000}+)\$(?!\d)"  # "$5 or $6" holds no formula
    r"|\\\[((?:[^\\]|\\[^\[\]])++)\\\]|\\\(((?:[^\\]|\\[^()])++)\\\)"
    r"|(\\begin\{\w+\}(?:[^\\]|\\(?!begin|end).)*+\\end\{\w+\})"
    rf"|((?:{EXPRESSION.pattern})(?: ?= ?(?:{EXPRESSION.pattern}))*+)",
    re.DOTALL,
)
_JOINT = re.compile(r"[\s$]*+(?:\\\))?(?:,? ?(?:\\text\{ ?)?(?P<word>and|or)(?: ?\})?|,)[\s$]*+(?:\\\()?")
_WORD = re.compile(r"[^\W\d_]{2}")


def _formulas(text: str) -> list[Place]:
    return [Place(*match.span(), match[match.lastindex or 0].strip()) for match in _FORMULA.finditer(text)]


def _listed(text: str, places: list[Place], needs_word: bool) -> str:
    """The first of `places`, with those that commas, "and" or "or" join to it. They may run backwards."""
    joined = places[:1]
    has_word = False
    for place in places[1:]:
        left, right = sorted((joined[-1], place))
        if not (joint := _JOINT.fullmatch(text, left.end, right.start)):
            break
        joined.append(place)
        has_word = has_word or bool(joint["word"])
        if needs_word and not has_word:
            return places[0].text
    return ", ".join(dict.fromkeys(place.text for place in sorted(joined)))


def _located(text: str) -> str | None:
    if declared := declarations(text):
        return _listed(text, declared[::-1], needs_word=False)
    if "\n" not in text and not re.search(r"\. |[$:]|\\[(\[]", text) and not _WORD.search(_FORMULA.sub("", text)):
        return text
    for statement in reversed(statements(text)):
        found = _formulas(statement.text)
        is_first = found and not statement.text[: found[0].start].strip("\\$") and found[0].text not in ("a", "I")
        is_heading = statement.cue.startswith("answer:") and len(_formulas(text[statement.end :])) > 2
        if is_first and not is_heading:
            return _listed(statement.text, found, needs_word=False)
        if re.fullmatch(r"[^\W\d]+\.?", sentence := first_sentence(statement.text)):
            return sentence
    found = _formulas(text)
    telling = [place for place in found if re.search(r"[-+^\d\\]", place.text)]
    if telling := telling or [place for place in found if text[place.start] in "$\\"]:
        return _listed(text, telling[::-1], needs_word=True)
    return text if re.fullmatch(r"[^\W\d]+\.?", text) else None


def read_formula(text: str) -> str | None:
    """The formula that is set apart or stated as the answer, or else the last one. Dollar signs are optional."""
    formula = (_located(as_latex(text).strip()) or "").removeprefix("\\$").strip("$. \n")
    return formula if 0 < len(formula) <= LONGEST_FORMULA else None


def is_formula(answer: str) -> bool:
    """Whether a right answer is plainly mathematics: LaTeX, a power, a pair of numbers or a sum with a variable."""
    formula = read_formula(answer) or ""
    is_whole = declarations(answer) or not _WORD.search(_FORMULA.sub("", as_latex(answer)))
    signs = (
        r"\\[A-Za-z]{2}|[\w)]\^|^[(\[]-?[\d.]+ ?,.*[)\]]$|\b\d*[a-z] ?[+=<>] ?-?\w|\d[a-z] ?- ?\w|\d ?[-+] ?\d*[a-z]\b"
    )
    return bool(is_whole and re.search(signs, formula))


def same_formula(found: str, wanted: str) -> bool:
    first, second = (without_markup(formula).strip() for formula in (found, wanted))
    if plain_value(first) is not None and plain_value(second) is not None:
        return same_number(first, second, digits=6)
    if first == second or (first.isalpha() and second.isalpha() and len(first) > 3):
        return first.casefold() == second.casefold()
    # A formula that is too slow by itself costs its time once, and not once for each that it meets.
    return all(ask("equal", each, "1") != TOO_SLOW for each in (found, wanted)) and bool(ask("equal", found, wanted))
