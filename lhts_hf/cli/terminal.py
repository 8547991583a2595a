"""Showing a model's text in a terminal."""

from collections.abc import Iterable

from ..data.report import escaped

_INDENT = "    "


def _indented(text: str) -> str:
    return escaped(text).replace("\n", "\n" + _INDENT)


def printable(text: str) -> str:
    """Indent the text, and spell out control characters so that they cannot drive the terminal."""
    return _INDENT + _indented(text)


def print_as_it_comes(label: str, pieces: Iterable[str]) -> None:
    """Print a label and then a text as `printable` would, a piece at a time."""
    print(f"[{label}]\n{_INDENT}", end="", flush=True)
    for piece in pieces:
        print(_indented(piece), end="", flush=True)
    print("\n")
