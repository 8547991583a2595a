"""The paper's own method: its algorithm against a plain transcription, and a model that reads T from its prefix."""

import copy
import json
from pathlib import Path

import exact
import pytest
import tiny
import torch
import yaml
from torch.testing import assert_close

from lhts_hf import LHTSForCausalLM
from lhts_hf.cli.main import main
from lhts_hf.training.checkpoint_files import MANIFEST_NAME

RECIPES = Path(__file__).parents[2] / "scripts/recipes"
LENGTH, RATE = 7, 0.05


def algorithm_1(steps, temperatures, clip, horizon, beta):
    """Algorithm 1 as the paper prints it. Each step is a list of sequences, each with its temperature."""
    p = tiny.base()
    q = copy.deepcopy(p)
    vector = torch.zeros(16, requires_grad=True)
    theta = [vector, *q.parameters()]
    b, m, n = torch.zeros(LENGTH), dict.fromkeys(temperatures, 0.0), 0
    for rows in steps:
        seen = []
        for tokens, t in rows:
            x = torch.tensor([tiny.START, *tokens])
            log_p = p(x[None, :-1]).logits[0].log_softmax(-1).detach()
            s = log_p[range(LENGTH), x[1:]].flip(0).cumsum(0).flip(0)
            s = s - torch.cat([s[horizon:], torch.zeros(horizon)])
            n, b = n + 1, b + s
            seen.append((x, t, log_p, s))
        losses = []
        for x, t, log_p, s in seen:
            w = ((1 - t) / t * (s - b / n)).clamp(max=clip).exp()
            embeddings = q.get_input_embeddings()(x[:-1])
            embeddings = torch.cat([embeddings[:1] + (1 - t) * vector, embeddings[1:]])
            log_q = q(inputs_embeds=embeddings[None]).logits[0].log_softmax(-1)
            loss = -(w * log_q[range(LENGTH), x[1:]]).sum() + beta * (log_p.exp() * (log_p - log_q)).sum()
            m[t] += float(loss.detach())
            losses.append((loss, t))
        total = sum(loss / (m[t] / n) for loss, t in losses) / len(rows)
        for weight, gradient in zip(theta, torch.autograd.grad(total, theta), strict=True):
            weight.data -= RATE * gradient
    return vector, q


@pytest.mark.parametrize(
    ("size", "accumulation", "temperatures"), [(1, 1, [0.5, 0.9]), (2, 2, [0.5, 0.9]), (2, 1, [0.7])]
)
def test_the_papers_recipe_takes_the_steps_of_algorithm_1(tmp_path, size, accumulation, temperatures):
    recipe = yaml.safe_load((RECIPES / "paper_gpt2_small.yaml").read_text(encoding="utf-8"))
    assert (recipe["lora_rank"], recipe["myopic_skip"]) == (0, False)
    settings = {name: recipe[name] for name in ("algorithm_1", "sample_source", "kl_beta")}
    settings |= {"horizon": 3, "log_weight_clip": 0.7, "optim": "sgd", "learning_rate": RATE, "max_grad_norm": 0}
    settings |= {"lr_scheduler_type": "constant", "max_steps": 5, "temperatures": temperatures}
    settings |= {"per_device_train_batch_size": size, "gradient_accumulation_steps": accumulation}
    data = torch.randint(1, 64, (20, LENGTH), generator=torch.Generator().manual_seed(0)).tolist()
    model = tiny.wrapped(myopic_skip=False)
    trainer = tiny.trainer(tmp_path, model, [{"input_ids": row} for row in data], **settings)
    steps = [[] for _ in range(5)]
    compute_loss = trainer.compute_loss

    def watched(model, inputs, **options):
        drawn = [round(value, 3) for value in inputs["long_horizon_temperature"].tolist()]
        steps[trainer.state.global_step] += zip(inputs["input_ids"][:, 1:].tolist(), drawn, strict=True)
        return compute_loss(model, inputs, **options)

    trainer.compute_loss = watched
    trainer.train()
    assert {t for rows in steps for _, t in rows} == set(temperatures)
    vector, q = algorithm_1(steps, temperatures, 0.7, 3, recipe["kl_beta"])
    assert vector.abs().max() > 1e-4
    assert_close(model.temperature_prefix.vector, vector, atol=1e-6, rtol=1e-3)
    assert_close(model.language_model.state_dict(), q.state_dict(), atol=1e-5, rtol=1e-4)


def test_the_prefixs_rate_gives_adams_steps_for_an_input_that_is_scaled_by_the_range(tmp_path):
    model, recorder = tiny.wrapped(myopic_skip=False), tiny.Gradients()
    settings = {"estimator": "paper", "temperature_range": (0.8, 1.1), "lr_scheduler_type": "constant", "max_steps": 3}
    tiny.trainer(tmp_path, model, tiny.rows(), parts={"callbacks": [recorder]}, weight_decay=0.5, **settings).train()
    scaled = torch.zeros(16, requires_grad=True)  # The prefix is scaled * (1 - T) / 0.2.
    adam = torch.optim.Adam([scaled], 0.03)
    for gradients in recorder.steps:
        scaled.grad = gradients["temperature_prefix.vector"] / 0.2
        adam.step()
    assert_close(model.temperature_prefix.vector, scaled / 0.2, atol=1e-3, rtol=1e-3)


def test_a_resumed_run_keeps_its_prefixs_rate_or_its_lack_of_one(tmp_path, monkeypatch):
    def run(name, resume=None, **settings):
        settings |= {"estimator": "paper", "length_policy": "exact", "save_strategy": "steps", "save_steps": 1}
        trainer = tiny.trainer(tmp_path / name, tiny.wrapped(myopic_skip=False), tiny.rows(), **settings)
        trainer.train(resume and str(tmp_path / resume / "checkpoint-1"))
        return trainer.model.state_dict()

    own = run("own", prefix_learning_rate=0.1)
    assert_close(run("own again", "own"), own, atol=0, rtol=0)
    with monkeypatch.context() as patch:
        patch.setattr("lhts_hf.training.plan._PREFIX_LEARNING_RATE", None)
        shared = run("shared")
    path = tmp_path / "shared/checkpoint-1" / MANIFEST_NAME
    record = json.loads(path.read_bytes())
    del record["settings"]["prefix_learning_rate"], record["settings"]["algorithm_1"]
    path.write_text(json.dumps(record))
    assert_close(run("shared again", "shared"), shared, atol=0, rtol=0)
    with pytest.raises(ValueError, match="`prefix_learning_rate` = None"):
        run("refused", "shared", prefix_learning_rate=0.1)


def test_the_recipe_for_gpt2_moves_the_likelihood_with_t_through_the_prefix_alone(tmp_path):
    toy = {"vocab_size": 5, "eos_token_id": None, "initializer_range": 0.3}
    tiny.base(**toy).save_pretrained(tmp_path / "base")
    flags = {"config": RECIPES / "lhts_gpt2_paper.yaml", "model": tmp_path / "base", "output_dir": tmp_path / "out"}
    flags |= {"start_token_id": 0, "max_new_tokens": 3, "max_steps": 30, "per_device_train_batch_size": 128}
    flags |= {"bf16": "false", "save_strategy": "no"}
    main(["train", *(word for name, value in flags.items() for word in (f"--{name}", str(value)))])
    model = LHTSForCausalLM.from_pretrained(tmp_path / "out")
    rows = exact.outputs(5, 3)
    log_p = exact.log_probs(tiny.base(**toy), [0], rows)
    low, one, high = (
        exact.log_probs(model, [0], rows, long_horizon_temperature=t).exp() @ log_p for t in (0.9, 1, 1.1)
    )
    myopic = [(exact.log_probs(tiny.base(**toy), [0], rows, t).exp() - log_p.exp()) @ log_p for t in (0.9, 1.1)]
    assert low - one > 0.2 * myopic[0] > 0 > 0.2 * myopic[1] > high - one
    model.temperature_prefix.vector.data.zero_()
    assert_close(*(exact.log_probs(model, [0], rows, long_horizon_temperature=t) for t in (0.9, 1.1)))
