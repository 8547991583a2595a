import pytest
import torch
from transformers import PreTrainedConfig

from lhts_hf.core.chunked_loss import Distribution, chunked_loss
from lhts_hf.model.network import LogitFinish, OutputHead


def problem(count, config, bias=True):
    weight, offset, hidden = (torch.randn(shape, requires_grad=True) for shape in ((70, 8), (70,), (count, 8)))
    head = OutputHead(weight, offset if bias else None, LogitFinish.of(PreTrainedConfig(**config)))
    student = Distribution(head, hidden, 0.5 + torch.rand(count))
    other = OutputHead(torch.randn(70, 8), None, LogitFinish())
    teacher = Distribution(other, torch.randn(count, 8), 0.5 + torch.rand(count))
    parameters = [weight, offset] if bias else [weight]
    return student, teacher, parameters, torch.randint(70, (count,)), torch.randn(count), torch.rand(count)


@pytest.mark.parametrize("chunk_size", [1, 5, 100])
@pytest.mark.parametrize("teacher_weight", [0.0, 1.0])
@pytest.mark.parametrize("config", [{}, {"logit_scale": 0.5}, {"final_logit_softcapping": 3.0}])
def test_value_and_gradients_match_the_plain_formula(chunk_size, teacher_weight, config):
    student, teacher, parameters, tokens, weights, scale = inputs = problem(13, config, bias=chunk_size != 5)
    log_q, log_t = ((d.head(d.hidden) * d.inverse_temperatures[:, None]).log_softmax(-1) for d in (student, teacher))
    kl = (log_t.exp() * (log_t - log_q)).sum(-1)
    each = -teacher_weight * (log_t.exp() * log_q).sum(-1) - weights * log_q[range(13), tokens] + 0.3 * kl
    found = chunked_loss(*inputs, teacher_weight=teacher_weight, kl_beta=0.3, chunk_size=chunk_size)
    torch.testing.assert_close((found.total, found.loss, found.kl), ((scale * each).sum(), each, kl))
    leaves = [student.hidden, *parameters]
    expected = torch.autograd.grad(7 * (scale * each).sum(), leaves)
    torch.testing.assert_close(torch.autograd.grad(7 * found.total, leaves), expected, atol=1e-4, rtol=1e-4)


def test_no_head_sees_more_than_a_chunk():
    student, teacher, *rest = problem(13, {})
    sizes = []

    def watched(distribution):
        return distribution._replace(head=lambda hidden: sizes.append(len(hidden)) or distribution.head(hidden))

    chunked_loss(watched(student), watched(teacher), *rest, teacher_weight=1, kl_beta=0, chunk_size=5).total.backward()
    assert sizes == [5, 5, 5, 5, 3, 3]


def test_a_fully_masked_batch_gives_zero_loss_and_zero_gradient():
    inputs = problem(0, {})
    total = chunked_loss(*inputs, teacher_weight=1, kl_beta=0.1, chunk_size=4).total
    total.backward()
    assert total == 0
    assert not inputs[2][0].grad.any()


def test_huge_weights_do_not_overflow_a_half_precision_head():
    student, teacher, _, tokens, _, scale = problem(6, {})
    student = student._replace(head=OutputHead(student.head.weight.detach().half(), None, LogitFinish()))
    weights = torch.full((6,), 1e6)
    chunked_loss(
        student, teacher, [], tokens, weights, scale, teacher_weight=1, kl_beta=0, chunk_size=4
    ).total.backward()
    assert student.hidden.grad.isfinite().all()
    assert student.hidden.grad.abs().max() > 1e5


def test_no_denormal_slope_reaches_the_head():
    logits = torch.tensor([[0.0, -1.0, -23.0]], requires_grad=True)  # at T = 0.25, the last has probability 1e-40
    student = Distribution(torch.clone, logits, torch.tensor([4.0]))
    one = torch.ones(1)
    options = {"teacher_weight": 0, "kl_beta": 0, "chunk_size": 1}
    chunked_loss(student, student, [], torch.tensor([0]), one, one, **options).total.backward()
    slope = 4 * torch.tensor(-4.0).sigmoid()
    torch.testing.assert_close(logits.grad[0, :2], torch.stack([-slope, slope]))
    assert logits.grad[0, 2] == 0
