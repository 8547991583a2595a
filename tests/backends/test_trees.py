"""A tree of tokens must give what plain rows give, hold each distinct prefix once, and do little needless work."""

import numpy as np
import pytest
import tiny
import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close

from lhts_hf import LLM, LHTSForCausalLM, SamplingParams
from lhts_hf.backends.torch.probes import WELL_KNOWN
from lhts_hf.backends.torch.trees import Branch, TokenTree, TreeDecoder, tree_hidden_states
from lhts_hf.model import attention
from lhts_hf.model.attention import AttentionPlan, padded_width, takes_trees

NOTHING = torch.zeros(0, dtype=torch.long)
LLAMA_LIKE = {"intermediate_size": 32, "num_key_value_heads": 1, "head_dim": 8, "sliding_window": None}
EXPERTS = {"num_experts": 4, "num_local_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
CLOSE = {"atol": 2e-3, "rtol": 1e-3}


def alone(policy, ids, temperature):
    ids = torch.tensor([ids])
    return policy.hidden_states(ids, torch.ones_like(ids), torch.tensor([temperature]))[0]


@pytest.mark.parametrize("family", [*WELL_KNOWN, "granite", "cohere"])
@torch.no_grad()
def test_rows_join_branch_and_end_and_each_prefix_is_held_once(family):
    settings = {**LLAMA_LIKE, **EXPERTS} if family != "gpt2" else {}
    base = tiny.base(family, initializer_range=0.2, max_position_embeddings=128, **settings)
    policy = tiny.perturb(LHTSForCausalLM.from_base(base), 0.02).policy()
    assert takes_trees(policy.network)
    decoder = TreeDecoder()
    rows = []
    for step in range(20):
        parents = torch.randint(len(rows), (int(torch.randint(1, 10, ())),)) if rows else NOTHING
        tokens = torch.randint(1, 4, parents.shape)
        prompts = [([0, 5, 6, *range(step, 3 * step + 1)], 0.5 + step % 2)] if step % 3 == 0 else []
        hidden = decoder.advance(policy, parents, tokens, prompts)
        rows = [([*rows[p][0], t], rows[p][1]) for p, t in zip(parents.tolist(), tokens.tolist(), strict=True)]
        rows += prompts
        if step in (0, 3, 18, 19):
            assert_close(hidden, torch.stack([alone(policy, *row)[-1] for row in rows]), **CLOSE)
    assert len(decoder.tree) == len({(t, *row[: end + 1]) for row, t in rows for end in range(len(row))})


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("bloom", {}),
        ("gemma2", {}),
        ("falcon", {"alibi": True}),
        ("mamba", {"state_size": 4}),
        ("lfm2", {**LLAMA_LIKE, "layer_types": ["conv", "full_attention"]}),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}),
    ],
)
def test_other_kinds_of_attention_take_no_tree(family, settings):
    assert not takes_trees(LHTSForCausalLM.from_base(tiny.base(family, **settings)).language_model)


@torch.no_grad()
def test_ended_rows_stay_cached_within_the_budget():
    model = tiny.learned("llama", max_position_embeddings=1024)
    fed = []
    model.get_input_embeddings().register_forward_hook(lambda layer, args, out: fed.append(args[0].numel()))
    decoder = TreeDecoder(spare_tokens=550)
    chat = [0, *torch.randint(1, 64, (599,)).tolist()]
    for prompt in (chat, [0, 0], chat):
        fed.clear()
        hidden = decoder.advance(model.policy(), NOTHING, NOTHING, [(prompt, 0.6)])
    assert fed == [600 - 551]
    assert_close(hidden[0], alone(model.policy(), chat, 0.6)[-1], **CLOSE)


@pytest.mark.parametrize("recomputes", [False, True])
def test_gradients_are_those_of_plain_rows(recomputes):
    model = tiny.learned("llama", size=0.1, max_position_embeddings=128).train()
    if recomputes:
        model.activation_checkpointing_enable()
    rows = [[0, *range(1, 60), 5, 6], [0, *range(1, 60), 7], [0, 1, 2, 9], [0, 1, 2, 9]]
    temperatures = [0.6, 0.6, 0.6, 0.9]
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    hidden, places = tree_hidden_states(model.policy(), rows, temperatures)
    plain = torch.cat([alone(model.policy(), *row) for row in zip(rows, temperatures, strict=True)])
    assert len(hidden) == 60 + 3 + 1 + 4
    found = torch.autograd.grad(hidden[torch.cat(places)].sin().mean(), weights)
    assert_close(found, torch.autograd.grad(plain.sin().mean(), weights), atol=1e-4, rtol=1e-3)


def test_a_compiled_network_gives_the_same_replies_and_is_not_compiled_again_as_trees_change():
    llm = LLM(tiny.learned("llama", num_hidden_layers=3, max_position_embeddings=256), tokenizer=tiny.tokenizer())
    graphs = []

    def replies(prompts, length):
        params = SamplingParams(sampler="model_particles", max_new_tokens=length, ignore_eos=True, seed=0)
        return [reply.tokens for reply in llm.generate(prompts, params)]

    calls = [(["abc", "d" * 40], 6), (["ab"], 2), (["abc", "e" * 30, "fg", "hij"], 40)]
    expected = [replies(*call) for call in calls]
    body = llm.backend.model.language_model.model
    body.compile(backend=lambda graph, inputs: graphs.append(graph) or graph.forward, dynamic=True)
    try:
        assert [replies(*call) for call in calls[:2]] == expected[:2]
        compiled = len(graphs)
        assert replies(*calls[2]) == expected[2]
        assert len(graphs) == compiled > 0
    finally:
        torch.compiler.reset()


@pytest.fixture
def calls(monkeypatch):
    """The shapes of the queries and keys of each call of the kernel, and the bytes that its mask holds."""
    seen = []

    def record(query, keys, values, mask, **options):
        assert options.get("is_causal", False) == (mask is None)
        seen.append((tuple(query.shape), tuple(keys.shape), 0 if mask is None else mask.untyped_storage().nbytes()))
        return scaled_dot_product_attention(query, keys, values, mask, **options)

    monkeypatch.setattr(attention, "scaled_dot_product_attention", record)
    return seen


def one_layer():
    return tiny.wrapped(tiny.base("llama", num_hidden_layers=1, max_position_embeddings=4096)).reference()


def random_tokens(count):
    return torch.randint(1, 64, (count,)).tolist()


@pytest.mark.parametrize("is_cached", [False, True])
@pytest.mark.parametrize("call_cost", [0, 1000, 200_000])
@pytest.mark.parametrize(("seed", "dtype"), [*((seed, torch.float32) for seed in range(4)), (0, torch.bfloat16)])
def test_values_and_gradients_are_those_of_the_dense_mask(monkeypatch, seed, dtype, call_cost, is_cached):
    monkeypatch.setattr(attention, "_CPU_CALL_COST", call_cost)
    monkeypatch.setattr(attention, "_LONG_STRETCH", 8)
    monkeypatch.setattr(attention, "_OFFSET_QUERIES", 16)
    generator = np.random.default_rng(seed)
    tree = TokenTree()
    paths = [Branch.empty(1.0), Branch.empty(0.5), Branch.empty(0.7)]
    for index in range(30):
        if is_cached and index == 10:
            tree.take_pending()
        slots, temperature = paths[generator.integers(len(paths))]
        parent = Branch(slots[: generator.integers(len(slots) // 2, len(slots) + 1)], temperature)
        paths.append(tree.extend(parent, generator.integers(3, size=generator.choice([1, 1, 3, 20, 50])).tolist()))
    stretches = tree.take_pending()
    size = padded_width(tree.size) if is_cached else tree.size
    seen = [slots[: end + 1] for tokens, slots, _ in stretches for end in range(len(slots))[-len(tokens) :]]
    dense = torch.zeros(len(seen), size, dtype=torch.bool)
    for row, slots in enumerate(seen):
        dense[row, slots] = True
    torch.manual_seed(seed)
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((len(seen), 6, 4), (size, 2, 4), (size, 2, 4))]
    with torch.set_grad_enabled(seed == 0):  # Gradients make a call dearer, and so give another plan.
        plan = AttentionPlan(stretches, torch.device("cpu"), size if is_cached else None)
    found = plan(*(part.to(dtype) for part in inputs), 0.3).float()
    by_head = [part.transpose(0, 1) for part in inputs]
    expected = scaled_dot_product_attention(*by_head, dense, scale=0.3, enable_gqa=True).transpose(0, 1)
    gradients = [torch.autograd.grad(result.sin().sum(), inputs) for result in (found, expected)]
    if dtype == torch.bfloat16:  # Short sequences then take the plain formula.
        pairs = [(found, expected), *zip(*gradients, strict=True)]
        assert max((own - right).norm() / right.norm() for own, right in pairs) < 0.02
    else:
        assert_close(found, expected)
        assert_close(*gradients, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_a_long_prompt_is_one_causal_call_and_its_next_turn_needs_no_dense_mask(calls):
    policy = one_layer()
    chat = random_tokens(3200)
    decoder = TreeDecoder(spare_tokens=4000)
    decoder.advance(policy, NOTHING, NOTHING, [(chat[:2000], 1.0)])
    assert calls == [((2, 1, 2000, 8), (2, 1, 2000, 8), 0)]
    found = decoder.advance(policy, NOTHING, NOTHING, [(chat, 1.0)])
    assert [(query[2], keys[2]) for query, keys, _ in calls[1:]] == [(1024, 3024), (176, 3200)]
    assert max(size for _, _, size in calls) < 2 * 3200 * 4
    assert_close(found[0], policy.network.model(torch.tensor([chat]))[0][0, -1], atol=2e-3, rtol=1e-3)


def test_in_training_only_the_replies_have_a_mask(calls):
    prompts = [[first, *random_tokens(599)] for first in (1, 2, 3)]
    rows = [[*prompt, fork, *random_tokens(9)] for prompt in prompts for fork in (1, 2, 3, 4)]
    tree_hidden_states(one_layer(), rows, [1.0] * len(rows))
    assert calls == [((3 * 2, 1, 610, 8), (3 * 2, 1, 610, 8), 0), ((3, 2, 30, 8), (3, 2, 630, 8), 3 * 30 * 630 * 4)]


@pytest.mark.parametrize("device", ["cpu", "meta"])  # Any device but the CPU is planned for as an accelerator.
@pytest.mark.parametrize(("prompts", "branches"), [(8, 1), (256, 1), (64, 4)])
@torch.no_grad()
def test_a_step_reads_only_each_prompts_own_tree(calls, device, prompts, branches):
    tree = TokenTree()
    paths = [tree.extend(Branch.empty(1.0), [0, index, *range(58)]) for index in range(prompts)]
    tree.take_pending()
    for path in paths:
        for token in range(branches):
            tree.extend(path, [token])
    size = padded_width(tree.size)
    keys = torch.zeros(size, 1, 4, device=device)
    AttentionPlan(tree.take_pending(), torch.device(device), size)(keys[: prompts * branches], keys, keys, None)
    assert len(calls) <= 2
    assert sum(query[0] for query, _, _ in calls) == prompts
    assert {(query[2], keys[2]) for query, keys, _ in calls} == {(branches, 64)}


@pytest.mark.parametrize("rows", [1, 6])
@torch.no_grad()
def test_shapes_repeat_from_step_to_step(calls, rows):
    policy = one_layer()
    decoder = TreeDecoder()
    decoder.advance(policy, NOTHING, NOTHING, [([first, *random_tokens(31)], 1.0) for first in range(rows)])
    for _ in range(64):
        decoder.advance(policy, torch.arange(rows), torch.tensor(random_tokens(rows)))
    assert [keys[2] for _, keys, _ in calls[1:]] == [64] * 32 + [96] * 32
    assert len(set(calls[1:])) == 2
