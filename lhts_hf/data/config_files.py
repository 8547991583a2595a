"""Read a YAML or JSON config file, keeping every value as the user typed it."""

import json
import logging
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

import yaml

from .columns import normalise
from .decoding import read_chunks
from .report import Report, shorten, suggestion

logger = logging.getLogger(__name__)

MAX_CONFIG_CHARS = 256_000
MAX_CONFIG_NESTING = 32
MAX_CONFIG_VALUES = 10_000
MAX_EXPANDED_CHARS = 4 * MAX_CONFIG_CHARS

_TAG = "tag:yaml.org,2002:"
_PLAIN_TAGS = {_TAG + name for name in ("str", "int", "float", "bool", "null", "timestamp", "value", "seq", "map")}
_TOO_DEEP = f"nested deeper than the limit of {MAX_CONFIG_NESTING} levels. Flatten it, or remove a circular alias."
_TOO_MANY = (
    f"more than the limit of {MAX_CONFIG_VALUES:,} values or {MAX_EXPANDED_CHARS:,} characters with aliases expanded. "
    "Remove some."
)


def read_config(path: str | os.PathLike[str], known_keys: Collection[str]) -> dict[str, Any]:
    """Return a config file's settings under their spelling in `known_keys`.

    Scalars are strings, so `1e-4`, `007` and `no` reach the caller unchanged, and null is None.

    Raises:
        FileNotFoundError: There is no such file.
        ValueError: The file is malformed or over a limit, or has an unknown or repeated key.
    """
    file = Path(path).expanduser()
    if not file.exists() or file.is_dir():
        raise FileNotFoundError(f"{file}: no such config file.")
    text = _read(file)
    is_json = file.suffix.lower() == ".json"
    try:
        # JSON is YAML but for tab indentation. Going through YAML gives each key its line number.
        loader = _Loader(text.replace("\t", " ") if is_json else text, file)
        if is_json and text.strip():
            _check_json(text, file)
        root = loader.get_single_node()
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        context = f"{error.context} from line {error.context_mark.line + 1}, " if error.context_mark else ""
        raise ValueError(
            f"{file}, line {mark.line + 1 if mark else 1}: invalid YAML ({context}{error.problem}). Write `key: value`,"
            " indent with spaces, and put single quotes around values with a colon or backslash."
        ) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ValueError(f"{file}, line {line}: remove the control character U+{error.character:04X}.") from None
    if root is None or root.tag == _TAG + "null":
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise loader.error(root, "a config file must be a mapping, with one `key: value` per line.")

    spellings = {normalise(key): key for key in known_keys}
    config = {}
    for key, (node, value) in loader.entries(root, 1).items():
        name = key if key in known_keys else spellings.get(normalise(key.lstrip("-")))
        if name is None:
            hint = suggestion(normalise(key), known_keys) or " The command's --help lists the keys."
            raise loader.error(node, f"unknown key {shorten(key)}.{hint}")
        if name in config:
            raise loader.error(node, f"{key!r} sets {name!r} a second time. Remove one.")
        config[name] = value
    return config


def _read(path: Path) -> str:
    report = Report()
    text = ""
    for chunk in read_chunks(path, report):
        text += chunk
        if len(text) > MAX_CONFIG_CHARS:
            raise ValueError(f"{path}: over the limit of {MAX_CONFIG_CHARS:,} characters. Is this a config file?")
    for message in report.messages(str(path)):
        logger.warning(message)
    return text


def _check_json(text: str, path: Path) -> None:
    try:
        json.loads(text, parse_int=str)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"{path}, line {error.lineno}: invalid JSON ({error.msg}). JSON allows no comments or trailing commas."
        ) from None
    except RecursionError:
        raise ValueError(f"{path}: {_TOO_DEEP}") from None


class _Loader(yaml.SafeLoader):
    """Builds strings, lists and dicts from YAML nodes within the limits. It never constructs a tagged object."""

    def __init__(self, text: str, path: Path) -> None:
        super().__init__(text)
        self._path = path
        self._depth = self._parsed = self._values = self._chars = 0

    def error(self, place: yaml.Node | yaml.Event, message: str) -> ValueError:
        return ValueError(f"{self._path}, line {place.start_mark.line + 1 if place.start_mark else 1}: {message}")

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._parsed += 1
        if self._depth > MAX_CONFIG_NESTING or self._parsed > MAX_CONFIG_VALUES:
            raise self.error(self.peek_event(), _TOO_DEEP if self._depth > MAX_CONFIG_NESTING else _TOO_MANY)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def entries(self, node: yaml.MappingNode, depth: int) -> dict[str, tuple[yaml.Node, Any]]:
        """Map each key to its node and its value. Keys written here override those merged in with `<<`."""
        own: dict[str, tuple[yaml.Node, Any]] = {}
        merged: dict[str, tuple[yaml.Node, Any]] = {}
        for key_node, value_node in node.value:
            if key_node.tag == _TAG + "merge":
                for base in value_node.value if isinstance(value_node, yaml.SequenceNode) else [value_node]:
                    if not isinstance(self._value(base, depth), dict):
                        raise self.error(key_node, "`<<` takes a mapping or a list of mappings.")
                    merged = {**self.entries(base, depth + 1), **merged}
                continue
            key = self._value(key_node, depth)
            if not isinstance(key, str):
                raise self.error(key_node, "a key must be a name.")
            if key in own:
                raise self.error(key_node, f"{key!r} is already set on line {own[key][0].start_mark.line + 1}.")
            own[key] = key_node, self._value(value_node, depth)
        return {**merged, **own}

    def _value(self, node: yaml.Node, depth: int) -> Any:
        self._values += 1
        self._chars += len(node.value)
        if depth > MAX_CONFIG_NESTING:
            raise self.error(node, _TOO_DEEP)
        if self._values > MAX_CONFIG_VALUES or self._chars > MAX_EXPANDED_CHARS:
            raise self.error(node, _TOO_MANY)
        if node.tag not in _PLAIN_TAGS:
            raise self.error(node, f"the tag {shorten(node.tag)} is not allowed. Quote the value if it is text.")
        if isinstance(node, yaml.MappingNode):
            return {key: value for key, (_, value) in self.entries(node, depth + 1).items()}
        if isinstance(node, yaml.SequenceNode):
            return [self._value(item, depth + 1) for item in node.value]
        if node.tag == _TAG + "null":
            return None
        # JSON escapes an emoji as two surrogates, which PyYAML leaves unjoined.
        return node.value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
