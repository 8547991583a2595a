import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from lhts_hf.serve.text import ReplyText


def pieces(text, stop):
    """What is sent for a text that comes a byte at a time."""
    core = Tokenizer(models.BPE({c: i for i, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    reply = ReplyText(PreTrainedTokenizerFast(tokenizer_object=core), [], stop)
    tokens = core.encode(text).ids
    sent = [reply.advance(tokens[:count], count == len(tokens)) for count in range(1, len(tokens) + 1)]
    return [piece for piece in sent if piece]


@pytest.mark.parametrize(
    ("text", "stop", "expected"),
    [
        ("é😀a", [], ["é", "😀", "a"]),
        ("aab.aaab", ["aaab"], ["aab", "."]),
        ("xab", ["abc"], ["x", "ab"]),
        ("xa😀", ["a😀"], ["x"]),
    ],
)
def test_half_a_character_or_half_a_stop_string_is_held_back(text, stop, expected):
    assert pieces(text, stop) == expected


def test_a_continuation_keeps_its_first_space():
    core = Tokenizer(models.WordLevel({"▁It": 0, "▁is": 1}, "▁It"))
    core.decoder = decoders.Metaspace()
    assert ReplyText(PreTrainedTokenizerFast(tokenizer_object=core), [0], []).read([1]) == (" is", False)
