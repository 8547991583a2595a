"""A grammar takes every spelling of a valid JSON string, and nothing that JSON or the schema rules out."""

import json
import random
import re

import pytest
import tiny
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from lhts_hf import LLM
from lhts_hf.inference.grammars import json_reply, vocabulary_of
from lhts_hf.inference.replies import Prompt

MERGED = ["\\u", "\\/", '"\\', "00", "e9", '9"', "fcber", "\\n", "/a", '\\"', "d83d"]
EXAMPLES = [
    ({"type": "string"}, "café / 😀\n"),
    ({"type": "string", "pattern": "^.{1,9}$"}, "café/😀"),
    ({"type": "string", "pattern": "^[a-zü]+$"}, "über"),
    ({"type": "string", "format": "uri"}, "http://a.b/a"),
    ({"enum": ["café", "cafeteria", "北京"]}, "café"),
    ({"enum": ["café", "cafeteria", "北京"]}, "北京"),
    ({"const": 'a"😀\\'}, 'a"😀\\'),
    ({"type": "object", "properties": {"prénom": {"const": "é"}}, "additionalProperties": False}, {"prénom": "é"}),
]


@pytest.fixture(scope="module")
def llm():
    pieces = ["<end>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *MERGED]
    core = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>")
    return LLM(tiny.base("llama", vocab_size=len(pieces)), tokenizer=tokenizer)


def matcher_of(llm, grammar):
    return vocabulary_of(llm.backend).matcher(grammar, Prompt([1]))


def takes(matcher, text, rng):
    """Feed `text` in tokens that are drawn at random from those that spell it."""
    rest = text.encode()
    while rest:
        token = rng.choice([i for i, own in enumerate(matcher.spellings.texts) if own and rest.startswith(own)])
        if not matcher.allowed()[token]:
            return False
        matcher.consume(token)
        rest = rest[len(matcher.spellings.texts[token]) :]
    return matcher.is_accepting()


@pytest.mark.parametrize(("schema", "value"), EXAMPLES)
def test_a_valid_value_passes_in_every_spelling(llm, schema, value):
    escaped = json.dumps(value).replace("/", "\\/")
    capitals = re.sub(r"(?<=\\u)\w{4}", lambda digits: digits[0].upper(), escaped)
    rng = random.Random(0)
    for text in [json.dumps(value, ensure_ascii=False), escaped, capitals] * 5:
        assert takes(matcher_of(llm, json_reply(json.dumps(schema))), text, rng), text


@pytest.mark.parametrize(
    "text", [r'"caf\u00e8"', r'"caf\u00e"', r'"caf\é"', r'"\ud83d"', r'\u0022café"', r'"café\u0022']
)
def test_an_escape_cannot_stand_for_what_the_schema_rules_out(llm, text):
    assert not takes(matcher_of(llm, json_reply('{"enum": ["café", "😀"]}')), text, random.Random(0))


def test_text_outside_a_json_string_has_no_escapes(llm):
    grammar = 'reply: /[^<]*/ "<" /[é]/ "<" json\njson: %json {"const": "é"}'
    assert takes(matcher_of(llm, grammar), 'a "\\q \\<é<"\\u00e9"', random.Random(0))
    assert not takes(matcher_of(llm, grammar), 'a "b <\\u00e9<"é"', random.Random(0))


def test_a_random_walk_never_meets_a_dead_end_and_ends_in_a_listed_value(llm):
    values = ["é", "a/b", "北", "😀", "😁x", 'q"', "\x7f"]
    rng = random.Random(0)
    texts = set()
    for _ in range(200):
        matcher = matcher_of(llm, json_reply(json.dumps({"enum": values})))
        text = b""
        while not matcher.is_accepting():
            token = int(rng.choice(matcher.allowed().nonzero()[0]))
            matcher.consume(token)
            text += matcher.spellings.texts[token]
        texts.add(text.decode().strip())
    assert {json.loads(text) for text in texts} == set(values)
    assert len(texts) > 3 * len(values)
