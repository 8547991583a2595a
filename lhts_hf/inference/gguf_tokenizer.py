"""A GGUF file's tokenizer and chat template, as a tokenizer of transformers."""

from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import BatchEncoding, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from .gguf_library import GgufFile


def _speller(file: GgufFile) -> Tokenizer:
    """A tokenizer that turns the file's tokens into text. It is a unigram one because two may spell the same bytes."""
    letters = bytes_to_unicode()
    special = []
    vocabulary = []
    for token in range(file.vocabulary_size):
        piece = file.piece(token)
        if piece and file.is_special(token):
            special.append(piece.decode(errors="replace"))
            vocabulary.append((special[-1], -1.0))
        else:
            vocabulary.append((piece.decode("latin-1").translate(letters), -1.0 - token / file.vocabulary_size))
    core = Tokenizer(models.Unigram(vocabulary))
    core.add_special_tokens(special)
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    if core.decode(file.tokenize("a")) == " a":  # SentencePiece marks the first word as if a space came before it
        core.decoder = decoders.Sequence([core.decoder, decoders.Strip(" ", 1, 0)])
    return core


class GgufTokenizer(PreTrainedTokenizerFast):
    """Splits text with llama.cpp, which knows the rules of every family that it runs. It gives no offsets."""

    file: GgufFile
    end_tokens: list[int]

    @classmethod
    def of(cls, file: GgufFile) -> "GgufTokenizer":
        core = _speller(file)
        bos, eos = (core.id_to_token(token) if token >= 0 else None for token in file.bos_and_eos)
        tokenizer = cls(tokenizer_object=core, bos_token=bos, eos_token=eos, name_or_path=str(file.path))
        tokenizer.file = file
        tokenizer.end_tokens = file.end_tokens
        template = file.chat_template()
        for_tools = file.chat_template("tool_use")
        tokenizer.chat_template = {"default": template, "tool_use": for_tools} if template and for_tools else template
        return tokenizer

    def __len__(self) -> int:
        return self.file.vocabulary_size

    def _encode_plus(self, text: Any, text_pair: Any = None, **options: Any) -> BatchEncoding:  # type: ignore[override]
        if text_pair is not None or options.get("return_offsets_mapping") or options.get("max_length"):
            raise ValueError("A GGUF file's tokenizer takes no pairs of texts, gives no offsets and cuts no text.")
        opening = [self.bos_token_id] if self.file.adds_bos and options.get("add_special_tokens", True) else []
        rows = [opening + self.file.tokenize(part) for part in ([text] if isinstance(text, str) else text)]
        kind = options.get("return_tensors")
        is_one = isinstance(text, str) and kind is None
        padding = options.get("padding_strategy", False)
        return self.pad({"input_ids": rows[0] if is_one else rows}, padding=padding, return_tensors=kind, verbose=False)
