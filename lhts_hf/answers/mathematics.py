"""Marking mathematical expressions, with the extra `math`."""

from math_verify import parse, verify

from .numbers import declared


def compare(reply: str, answers: list[str]) -> tuple[bool, str | None]:
    """Whether the reply's final expression equals an answer, and that expression."""
    found = parse(reply)
    wanted = [parse(f"\\boxed{{{(declared(answer) or answer).strip('$ ')}}}") for answer in answers]
    if not any(wanted):
        raise ValueError(f"the answer {answers[0]!r} is no mathematical expression. Correct it, or change --marker.")
    return any(verify(gold, found) for gold in wanted), str(found[0]) if found else None
