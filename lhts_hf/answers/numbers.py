"""Reading the number that a text gives as its answer."""

import re
from fractions import Fraction

_DECIMAL = r"(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<!\.)\.\d+"
_NUMBER = re.compile(
    rf"""(?P<minus>(?<![0-9A-Za-z)%-])-[$€£¥]?)?  # a hyphen after a word or a number is no sign
    (?<![0-9A-Za-z^])(?<!\^\{{)(?<!\d\.)          # nor is the 2 of CO2 or of cm^2 a number
    (?:(?P<whole>\d+)\ (?=\d{{1,2}}/\d))?
    (?P<top>{_DECIMAL})(?P<exponent>[eE][-+]?\d{{1,3}}(?!\d))?
    (?:\ ?/\ ?(?P<bottom>{_DECIMAL}))?""",
    re.VERBOSE,
)
_TOLERANCE = Fraction(1, 10_000)


def _plain(text: str) -> str:
    """Without LaTeX's and Unicode's ways of writing a number."""
    text = text.replace("\u2212", "-").replace("\\$", "$")
    text = re.sub(r"(?<=\d)(?=\\[dt]?frac)", " ", text)
    text = re.sub(r"\\[dt]?frac\{(-?[\d.]+)\}\{([\d.]+)\}", r"\1/\2", text)
    return re.sub(r"\{,\}|,\\!|(?<=\d)(?:\\,|[\u2009\u202f])(?=\d{3})", ",", text)


def _value(match: re.Match[str]) -> Fraction | None:
    try:
        top = Fraction(match["top"].replace(",", "") + (match["exponent"] or ""))
        value = int(match["whole"] or 0) + top / Fraction((match["bottom"] or "1").replace(",", ""))
    except (ValueError, ZeroDivisionError):  # thousands of digits, or 1/0
        return None
    return -value if match["minus"] else value


def boxed(text: str) -> str | None:
    """What the last complete \\boxed{...} holds."""
    for opening in reversed(list(re.finditer(r"\\boxed\s*\{", text))):
        depth = 1
        for place in range(opening.end(), len(text)):
            depth += {"{": 1, "}": -1}.get(text[place], 0)
            if depth == 0:
                return text[opening.end() : place]
    return None


def declared(text: str) -> str | None:
    """The answer that a text sets apart, in a box or after GSM8K's `####`. A Markdown heading is none."""
    marked = re.findall(r"####[ \t]*([-\u2212$€£¥]*\.?\d(?!\d*\. \w).*)", text)
    return boxed(text) or (marked[-1] if marked else None)


def last_number(text: str) -> Fraction | None:
    """The number that is set apart as the answer, or else the last one."""
    matches = list(_NUMBER.finditer(_plain(declared(text) or ""))) or list(_NUMBER.finditer(_plain(text)))
    return _value(matches[-1]) if matches else None


def only_number(text: str) -> Fraction | None:
    """The value of a text that is one number, or that sets one apart."""
    match = _NUMBER.fullmatch(_plain(declared(text) or text).strip().lstrip("$€£¥+").rstrip("$€%\\. "))
    return _value(match) if match else None


def same_number(found: Fraction, wanted: Fraction) -> bool:
    """A whole number must be met exactly, and any other to about four places, so that 0.33333 is 1/3."""
    return abs(found - wanted) <= (_TOLERANCE * min(abs(wanted), Fraction(1)) if wanted.denominator > 1 else 0)
