"""What a tokenizer says of a model that another engine runs, and whether it is that model's."""

from collections.abc import Callable

from transformers import PreTrainedTokenizerBase

from ..lm.load_start_token import sample_chat, with_turn_ends

# Common and rare words, digits, code and other scripts, so that its tokens come from all over a vocabulary.
SAMPLE_TEXT = "The quick brown fox owes 1,234.5 dollars to Zbigniew: def f(x): return x[0] # thermodynamics, naïve 你好"


def framing_tokens(
    tokenizer: PreTrainedTokenizerBase, end_token_ids: list[int], vocabulary_size: int
) -> tuple[int | None, list[int], list[int]]:
    """The start token, the empty prompt and the end tokens, by the rules that a stock model has in torch."""
    own = [token for token in (tokenizer.eos_token_id, *end_token_ids) if token is not None]
    ends = with_turn_ends(own, tokenizer, vocabulary_size)
    first = ends[:1] if tokenizer.bos_token_id is None else [tokenizer.bos_token_id]
    if not first:
        raise ValueError(f"The tokenizer of {tokenizer.name_or_path} has no BOS or EOS token to begin a prompt with.")
    return first[0] if sample_chat(tokenizer)[:1] in ([], first) else None, first, ends


def check_meanings(tokenizer: PreTrainedTokenizerBase, tokenize: Callable[[str], list[int]], whose: str) -> None:
    """Refuse `tokenizer` if it reads other words in the ids that the model's own `tokenize` gives.

    Two programs may split one text differently with the same vocabulary, so the ids themselves are not compared.
    """

    def read(ids: list[int]) -> str:
        return str(tokenizer.decode([token for token in ids if token < len(tokenizer)]))

    text = read(sample_chat(tokenizer)) + SAMPLE_TEXT
    expected = read(tokenizer.encode(text, add_special_tokens=False))
    found = read(tokenize(text))
    if "".join(found.split()) != "".join(expected.split()):
        begin = next((i for i, pair in enumerate(zip(found, expected, strict=False)) if pair[0] != pair[1]), 0)
        raise mismatch(tokenizer, whose, expected[begin : begin + 30], found[begin : begin + 30])


def mismatch(tokenizer: PreTrainedTokenizerBase, whose: str, meant: str, read: str) -> ValueError:
    return ValueError(
        f"The tokenizer {tokenizer.name_or_path or 'that was given'} is not {whose}: where the model means {meant!r}, "
        f"it reads {read!r}. Give the model's own as `tokenizer`."
    )
