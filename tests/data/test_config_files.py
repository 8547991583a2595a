import json

import pytest

from lhts_hf.data.config_files import MAX_CONFIG_CHARS, read_config

KEYS = ["learning_rate", "run_name", "streaming", "temperatures", "extra"]


@pytest.fixture
def read(tmp_path):
    def read(text, name="run.yaml", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return read_config(tmp_path / name, KEYS)

    return read


def test_scalars_stay_as_typed(read):
    text = "learning_rate: 1e-4\nrun_name: 007\nstreaming: no\ntemperatures: [0.90, 1]\nextra: {a: ~, b: 'null', c: }\n"
    assert read(text) == {
        "learning_rate": "1e-4",
        "run_name": "007",
        "streaming": "no",
        "temperatures": ["0.90", "1"],
        "extra": {"a": None, "b": "null", "c": None},
    }


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_encodings_and_crlf(read, encoding):
    text = "run_name: café\r\n\r\nextra: |\r\n  a\r\n  b\r\n"
    assert read(text, encoding=encoding) == {"run_name": "café", "extra": "a\nb\n"}


def test_json_with_tabs_and_escapes(read):
    text = json.dumps({"run_name": "a/\U0001f600", "streaming": True, "extra": None}, indent="\t")
    assert read(text, "run.json") == {"run_name": "a/\U0001f600", "streaming": "true", "extra": None}


def test_keys_take_their_known_spelling(read):
    assert read("Learning-Rate: 1\n--run_name: a\n") == {"learning_rate": "1", "run_name": "a"}


def test_aliases_and_merges(read):
    config = read("extra: &base {run_name: a, streaming: yes}\n<<: *base\nrun_name: b\n")
    assert (config["run_name"], config["streaming"]) == ("b", "yes")


@pytest.mark.parametrize("text", ["", "# nothing\n", "---\n"])
def test_empty_config(read, text):
    assert read(text) == {}


ALIASES = "extra:\n  k0: &k0 [x, x]\n" + "".join(f"  k{n + 1}: &k{n + 1} [*k{n}, *k{n}, *k{n}]\n" for n in range(20))
REFUSALS = {
    "unknown": ("run_name: a\nlerning_rate: 1\n", r"run.yaml, line 2: unknown key 'lerning_rate'.*'learning_rate'\?"),
    "repeated": ("run_name: a\nrun_name: b\n", "line 2: the key 'run_name' is repeated"),
    "repeated inside": ("extra:\n  a: 1\n  a: 2\n", "line 3: the key 'a' is repeated"),
    "respelled": ("run_name: a\nRun-Name: b\n", "line 2: .*a second time"),
    "list": ("- a\n", "must be a mapping"),
    "list as key": ("[a]: b\n", "is not a name"),
    "tab": ("extra:\n\ta: 1\n", "(?s)invalid YAML.*indent with spaces.*line 2"),
    "control": ("extra: a\nrun_name: \x07\n", "character #x0007"),
    "tag": ("extra: !!python/name:len\n", "the tag .*python/name"),
    "merge": ("<<: a\n", "expected a mapping"),
    "deep": ("extra: " + "[" * 5000, "recursion depth"),
    "circular": ("extra: &a [*a]\n", "limit of 256,000"),
    "circular merge": ("extra: &a {<<: *a}\n", "limit of 256,000"),
    "aliases": (ALIASES, "limit of 256,000"),
    "large": ("#" * (MAX_CONFIG_CHARS + 1), "limit of 256,000 characters"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_refusals(read, case):
    text, message = REFUSALS[case]
    with pytest.raises(ValueError, match=message):
        read(text)


def test_missing_file(tmp_path):
    with pytest.raises(FileNotFoundError, match="no such config file"):
        read_config(tmp_path / "run.yaml", KEYS)
