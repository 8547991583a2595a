"""From tokens to text: any cut between a prompt and its reply, and one rule for stop strings."""

import pytest
import tiny
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import ByT5Tokenizer, PreTrainedTokenizerFast

from lhts_hf.inference.text import Detokenizer, ReplyText

TEXT = "one é two 日本語 \U0001f642\U0001f642 one"


def byte_level():
    core = Tokenizer(models.BPE({c: i for i, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=core)


def written(tokenizer, tokens, prompt=(), **options):
    """The reply, and each text that a stream could have shown on the way."""
    text = ReplyText(Detokenizer(tokenizer), list(prompt), **options)
    shown = []
    for token in tokens:
        text.add(token)
        shown.append(text.settled)
    text.end()
    assert all(text.text.startswith(part) for part in shown)
    return text


def reply(said, prompt="", special=(), **options):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(list("1234Q"))
    tokenizer.add_special_tokens({"extra_special_tokens": list(special)})
    return written(tokenizer, tokenizer.encode(said), tokenizer.encode(prompt), **options)


@pytest.mark.parametrize("make", [tiny.byte_tokenizer, byte_level, ByT5Tokenizer])
def test_a_continuation_is_what_its_tokens_spell_wherever_the_prompt_ends(make):
    tokenizer = make()
    tokens = tokenizer.encode(TEXT, add_special_tokens=False)
    whole = [tokenizer.decode(tokens[:cut]) for cut in range(len(tokens) + 1)]
    for cut in range(1, len(tokens)):
        complete = max((text for text in whole[: cut + 1] if TEXT.startswith(text)), key=len)
        assert written(tokenizer, tokens[cut:], tokens[:cut], continues=True).text == TEXT[len(complete) :], cut


@pytest.mark.parametrize("make", [tiny.byte_tokenizer, byte_level])
def test_bytes_that_spell_nothing_lose_no_text_around_them(make):
    tokenizer = make()
    tokens = tokenizer.encode("é日one日", add_special_tokens=False)
    broken = tokens[:-7] + tokens[-6:-1]  # both of the long characters lack their last byte
    text = written(tokenizer, broken).text
    assert text.replace("\ufffd", "") == "éone"
    assert text.endswith("\ufffd")


@pytest.mark.parametrize(
    ("said", "stop", "text", "stops"),
    [
        ("\n\n42\n\nQ", ["\n\n"], "\n\n42", True),
        ("Q: 42", ["Q:"], "", True),
        ("a b c", ["c", "b"], "a ", True),
        ("a ab", ["abc"], "a ab", False),
        ("<think>a\n\nb</think>\n\n42\n\nQ", ["\n\n"], "<think>a\n\nb</think>\n\n42", True),
    ],
)
def test_the_rule_for_stop_strings(said, stop, text, stops):
    found = reply(said, stop=stop)
    assert (found.text, found.has_stopped) == (text, stops)


def test_a_special_token_is_hidden_unless_it_is_a_stop_or_asked_for():
    assert reply("a<tool>b", special=["<tool>"]).text == "ab"
    assert reply("a<tool>b", special=["<tool>"], stop=["<tool>"]).text == "a"
    assert reply("a<tool>b", special=["<tool>"], keeps_special=True).text == "a<tool>b"


@pytest.mark.parametrize("special", [(), ("<think>", "</think>")])
@pytest.mark.parametrize(
    ("prompt", "said", "final"),
    [
        ("", "<think>1</think> 2", "2"),
        ("", "<think>1", None),
        ("a:<think>\n", "1</think>2", "2"),
        ("a:<think>\n", "1", None),
        ("", " 2 ", "2"),
    ],
)
def test_only_what_follows_the_reasoning_is_final(special, prompt, said, final):
    assert reply(said, prompt, special).final == final
