"""Structured output, against enumeration."""

import json

import exact
import pydantic
import pytest
import scripted
import tiny
import torch
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from lhts_hf import LLM, SamplingParams
from lhts_hf.cli.main import main
from lhts_hf.sampling.params import SAMPLERS

PIECES = ["<end>", "a", "[", "]", ",", "1", "2", "1]", "[2", "2,"]
LISTS = {"type": "array", "items": {"enum": [1, 2]}, "minItems": 1, "maxItems": 2}
TEXTS = ["[1]", "[2]", "[1,1]", "[1,2]", "[2,1]", "[2,2]"]
PROMPT = [PIECES.index("a")]
T = 0.5


class Pet(pydantic.BaseModel, extra="forbid"):
    name: str = pydantic.Field(max_length=3)
    is_cat: bool


def spellings(text):
    """Every sequence of tokens that spells `text`, and then ends."""
    if not text:
        return [(tiny.END,)]
    firsts = [(token, piece) for token, piece in enumerate(PIECES) if text.startswith(piece)]
    return [(token, *rest) for token, piece in firsts for rest in spellings(text[len(piece) :])]


VALID = [row for text in TEXTS for row in spellings(text)]


@pytest.fixture(scope="module")
def lists():
    """A model that writes `PIECES`, and the log of p^(1/T) for each of `VALID`."""
    core = Tokenizer(models.BPE({piece: token for token, piece in enumerate(PIECES)}, []))
    core.decoder = decoders.Fuse()
    base = tiny.base("llama", vocab_size=len(PIECES), initializer_range=0.25)
    llm = LLM(base, tokenizer=PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>"), batch_size=4096)
    return llm, exact.log_target(base, PROMPT, VALID, T)


def pooled_distance(llm, log_target, count, **settings):
    """Total variation between the target and the mean of `count` pools."""
    params = SamplingParams(json_schema=LISTS, max_new_tokens=8, seed=0, **settings)
    shares = torch.zeros(len(VALID), dtype=torch.float64)
    for reply in llm.generate(["a"] * count, params):
        for member in reply.pool:
            shares[VALID.index(tuple(member.tokens))] += member.weight / count
    return float((shares - log_target.softmax(0)).abs().sum() / 2)


def test_particles_sample_the_target_among_valid_outputs_and_masking_does_not(lists):
    llm, log_target = lists
    particles = {"sampler": "particles", "long_horizon_temperature": T, "length_policy": "exact"}
    distances = [pooled_distance(llm, log_target, 100, num_particles=count, **particles) for count in (1, 4, 32)]
    assert distances == sorted(distances, reverse=True)
    assert distances[-1] < 0.005

    # Masking renormalises each step over the tokens that can still lead to a valid output.
    table = exact.next_log_probs(llm.backend.model.reference().network, PROMPT, VALID) / T
    log_masked = torch.zeros(len(VALID), dtype=torch.float64)
    for place, row in enumerate(VALID):
        for step, token in enumerate(row):
            allowed = sorted({other[step] for other in VALID if other[:step] == row[:step]})
            log_masked[place] += table[place, step, token] - table[place, step, allowed].logsumexp(0)
    assert pooled_distance(llm, log_masked, 100, sampler="vote", num_particles=30, temperature=T) < 0.04
    assert float((log_masked.exp() - log_target.softmax(0)).abs().sum() / 2) > 0.2


def test_the_exact_search_finds_the_likeliest_valid_output(lists):
    llm, log_target = lists
    params = SamplingParams(
        sampler="search", num_particles=16, length_policy="exact", json_schema=LISTS, max_new_tokens=8
    )
    assert tuple(llm.generate("a", params)[0].tokens) == VALID[log_target.argmax()]


@pytest.fixture(scope="module")
def bytes_llm():
    tokenizer = tiny.byte_tokenizer()
    model = tiny.learned("llama", vocab_size=len(tokenizer) + 3, max_position_embeddings=512, bos_token_id=1)
    return LLM(model, tokenizer=tokenizer)


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_every_sampler_keeps_to_the_schema(bytes_llm, sampler):
    spaces = bytes_llm.tokenizer.convert_tokens_to_ids(["\u2581", "<0x20>", "<0x0A>", "<0x09>"])
    brief = {"logit_bias": dict.fromkeys(spaces, -100), "max_new_tokens": 60}
    params = SamplingParams(sampler=sampler, num_particles=2, json_schema=Pet, top_p=0.9, seed=0, **brief)
    (reply,) = bytes_llm.chat("one", params)
    assert {member.finish_reason for member in reply.pool} == {"stop"}
    assert all(Pet.model_validate_json(member.text) for member in reply.pool)


@pytest.mark.parametrize("tags", [{}, {"added": ["<think>", "</think>"]}, {"special": ["<think>", "</think>"]}])
@pytest.mark.parametrize("opened", ["", "<think>"])
def test_a_reasoning_model_thinks_freely_first(tags, opened):
    template = "{# </think> #}{{ messages[0].content }}" + opened
    said = '<think>a < b {</think>\n{"name": "Bo", "is_cat": true}'.removeprefix(opened)
    llm = scripted.llm(said + " and more", scripted.tokenizer(template, **tags))
    (reply,) = llm.chat("hi", SamplingParams(temperature=0, json_schema=Pet))
    assert (reply.text, reply.final) == (said, '{"name": "Bo", "is_cat": true}')


@pytest.mark.filterwarnings("ignore:The server lists only")
@pytest.mark.parametrize("sampler", ["greedy", "beam", "particles"])
def test_a_schema_gets_past_the_tokens_that_a_server_lists(sampler, monkeypatch):
    llm = scripted.llm("No JSON here.")
    llm.backend.top_tokens = 1
    whole = scripted.base_prediction
    monkeypatch.setattr(
        scripted, "base_prediction", lambda log_p, *rest: whole(log_p.where(log_p > -1, -torch.inf), *rest)
    )
    with pytest.warns(UserWarning, match="equally likely"):
        (reply,) = llm.generate("a", SamplingParams(sampler=sampler, json_schema={"enum": ["yes", "no"]}, seed=0))
    assert json.loads(reply.text) in ("yes", "no")


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ("{", "must be a JSON object"),
        ([1], "must be a JSON object"),
        ({"type": "text"}, "cannot be used: Invalid type: text.$"),
        ({"type": "string", "pattern": "("}, "regex parse error"),
        ({"$ref": "other.json"}, "cannot be used"),
        ({"$ref": "#"}, "no token to draw"),
        ({"$defs": {str(i): {"items": {"$ref": f"#/$defs/{i + 1}"}} for i in range(200)}}, "over 500 levels"),
        ({"type": "string", "minLength": 3, "maxLength": 1}, "Unsatisfiable"),
    ],
)
def test_a_schema_that_cannot_be_kept_is_refused(bytes_llm, schema, message):
    with pytest.raises(ValueError, match=message):
        bytes_llm.chat("one", SamplingParams(json_schema=schema))


def test_what_cannot_be_enforced_is_named_in_a_warning():
    with pytest.warns(UserWarning, match="uniqueItems"):
        (reply,) = scripted.llm("[1]").chat("a", SamplingParams(json_schema={"type": "array", "uniqueItems": True}))
    assert reply.text == "[1]"


def test_the_command_takes_a_schema_or_its_file(tmp_path, capsys):
    tokenizer = tiny.byte_tokenizer()
    tokenizer.save_pretrained(tmp_path)
    tiny.base("llama", vocab_size=len(tokenizer), bos_token_id=1).save_pretrained(tmp_path)
    schema = '{"const": "café"}'
    (tmp_path / "schema.json").write_text(schema, encoding="utf-8-sig")
    for given in (schema, str(tmp_path / "schema.json")):
        main(
            ["generate", "--model", str(tmp_path), "--prompt", "one", "--max_new_tokens", "20", "--json_schema", given]
        )
        assert json.loads(capsys.readouterr().out.partition("\n")[2]) == "café"
