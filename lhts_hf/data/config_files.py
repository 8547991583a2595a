"""Read a YAML or JSON config file, keeping every value as the user typed it."""

import json
import os
from collections.abc import Collection
from pathlib import Path

import yaml

from .decoding import open_text
from .report import Report, normalise, shorten, suggestion

MAX_CONFIG_CHARS = 256_000
_TOO_DEEP = "nested deeper than the limit of 32 levels. Flatten it, or remove a circular alias."
_TOO_MANY = "more than the limit of 10,000 values or 1,024,000 characters with aliases expanded. Remove some."
_TAG = "tag:yaml.org,2002:"
_SCALARS = ("str", "int", "float", "bool", "timestamp", "value", "merge")


class _Loader(yaml.SafeLoader):
    """Leaves scalars as text, and gives up early on a file with too many values."""

    events = 0

    def get_event(self) -> yaml.Event:
        self.events += 1
        if self.events > 20_000:  # a value is at most two events
            raise ValueError(f"{self.name}: {_TOO_MANY}")
        return super().get_event()

    def construct_text(self, node: yaml.ScalarNode) -> str:
        # JSON escapes an emoji as two surrogates, which PyYAML leaves unjoined.
        return self.construct_scalar(node).encode("utf-16", "surrogatepass").decode("utf-16", "replace")


for _name in _SCALARS:
    _Loader.add_constructor(_TAG + _name, _Loader.construct_text)


def read_config(path: str | os.PathLike[str], known_keys: Collection[str]) -> dict[str, object]:
    """A config file's settings under their spelling in `known_keys`. Scalars are strings, and null is None."""
    file = Path(path).expanduser()
    if not file.is_file():
        raise FileNotFoundError(f"{file}: no such config file. If it is a pipe, save it to a file first.")
    report = Report()
    with open_text(file, report) as stream:
        text = stream.read(MAX_CONFIG_CHARS + 1).lstrip("\ufeff")
    report.log(str(file))
    if len(text) > MAX_CONFIG_CHARS:
        raise ValueError(f"{file}: over the limit of {MAX_CONFIG_CHARS:,} characters. Is this a config file?")
    try:
        if file.suffix.lower() == ".json" and text.strip():
            json.loads(text, parse_int=str)
            text = text.replace("\t", " ")  # JSON is YAML but for tabs, and YAML gives each key its line number
        loader = _Loader(text)
        loader.name = str(file)
        root = loader.get_single_node()
        if root is None or root.tag == _TAG + "null":
            return {}
        _check(root, file)
        settings = loader.construct_document(root)
    except RecursionError:
        raise ValueError(f"{file}: {_TOO_DEEP}") from None
    except json.JSONDecodeError as error:
        remedy = "JSON allows no comments or trailing commas."
        raise ValueError(f"{file}, line {error.lineno}: invalid JSON ({error.msg}). {remedy}") from None
    except yaml.MarkedYAMLError as error:
        raise ValueError(
            f"{file}, line {error.problem_mark.line + 1 if error.problem_mark else 1}: invalid YAML ({error.problem}). "
            "Write `key: value`, indent with spaces, and put single quotes around values with a colon or backslash."
        ) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ValueError(f"{file}, line {line}: remove the control character U+{error.character:04X}.") from None

    spellings = {normalise(key): key for key in known_keys}
    config = {}
    for key, node in {loader.construct_text(node): node for node, _ in root.value}.items():
        name = key if key in known_keys else spellings.get(normalise(key.lstrip("-")))
        if name is None:
            hint = suggestion(normalise(key), known_keys) or " The command's --help lists the keys."
            raise _error(file, node, f"unknown key {shorten(key)}.{hint}")
        if name in config:
            raise _error(file, node, f"{key!r} sets {name!r} a second time. Remove one.")
        config[name] = settings[key]
    return config


def _error(file: Path, node: yaml.Node, message: str) -> ValueError:
    return ValueError(f"{file}, line {node.start_mark.line + 1}: {message}")


def _check(root: yaml.Node, file: Path) -> None:
    """Refuse what PyYAML would let through: repeated keys, tagged objects, and aliases that expand without bound."""
    if not isinstance(root, yaml.MappingNode):
        raise _error(file, root, "a config file must be a mapping, with one `key: value` per line.")
    nodes: list[tuple[yaml.Node, int]] = [(root, 0)]
    characters = 0
    for node, depth in nodes:
        characters += len(node.value)
        if depth > 32 or len(nodes) > 10_000 or characters > 1_024_000:
            raise _error(file, node, _TOO_DEEP if depth > 32 else _TOO_MANY)
        if node.tag.removeprefix(_TAG) not in (*_SCALARS, "null", "seq", "map"):
            raise _error(file, node, f"the tag {shorten(node.tag)} is not allowed. Quote the value if it is text.")
        if isinstance(node, yaml.SequenceNode):
            nodes += [(item, depth + 1) for item in node.value]
        lines: dict[str, int] = {}
        for key, value in node.value if isinstance(node, yaml.MappingNode) else []:
            if not isinstance(key, yaml.ScalarNode) or key.tag == _TAG + "null":
                raise _error(file, key, "a key must be a name.")
            if key.tag == _TAG + "merge" and isinstance(value, yaml.ScalarNode):
                raise _error(file, key, "`<<` takes a mapping or a list of mappings.")
            if key.value in lines and key.tag != _TAG + "merge":
                raise _error(file, key, f"{key.value!r} is already set on line {lines[key.value]}.")
            lines[key.value] = key.start_mark.line + 1
            nodes += [(key, depth + 1), (value, depth + 1)]
