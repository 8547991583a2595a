"""The vocabulary loss from hidden states, a chunk of tokens at a time.

Each chunk's gradient is taken as soon as its logits exist, and the logits are then dropped. Memory is a few
(chunk_size, vocabulary) tensors, plus the output layer's gradient if that is trained.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

# At a low T many slopes are denormal in float32, which makes a matrix product many times slower on Intel processors.
_NEGLIGIBLE = 1e-25


class Distribution(NamedTuple):
    """softmax(head(hidden) * inverse_temperatures), for hidden (tokens, width) and inverse temperatures (tokens,)."""

    head: Callable[[Tensor], Tensor]
    hidden: Tensor
    inverse_temperatures: Tensor


class TokenLosses(NamedTuple):
    """`total` carries the gradient. The others are (tokens,), detached, and not multiplied by `scale`."""

    total: Tensor
    loss: Tensor
    cross_entropy: Tensor
    kl: Tensor


class _KnownGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, gradients: list[Tensor], *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*gradients)
        return value.clone()

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(gradient * outer[0] for gradient in ctx.saved_tensors)


def _into_log_probs(logits: Tensor, inverse_temperatures: Tensor) -> Tensor:
    """Overwrites `logits`: on a CPU, getting fresh memory of this size costs more than the arithmetic."""
    return torch.log_softmax(logits.mul_(inverse_temperatures[:, None]), -1, out=logits)


@torch.compiler.disable  # it takes its own gradients, in a loop whose length changes with the batch
def chunked_loss(
    student: Distribution,
    teacher: Distribution,
    head_parameters: Sequence[Tensor],
    tokens: Tensor,
    token_weights: Tensor,
    scale: Tensor,
    *,
    teacher_weight: float,
    kl_beta: float,
    chunk_size: int,
    reverse_kl: bool = False,
) -> TokenLosses:
    """The sum over tokens of

        scale * (teacher_weight * CE(teacher, q) - token_weight * log q(token) + kl_beta * KL(teacher || q)).

    With `reverse_kl`, KL(q || teacher) is added inside the brackets, and is the `kl` that is returned.

    q is `student`. The gradient reaches its hidden states and `head_parameters`, the tensors that its head reads.
    """
    wants_gradient = torch.is_grad_enabled()
    parameters = [parameter for parameter in head_parameters if parameter.requires_grad and wants_gradient]
    gradients = [torch.zeros_like(tensor, dtype=torch.float32) for tensor in (student.hidden, *parameters)]
    cross_entropy, entropy, log_q_token, reverse = torch.zeros(4, len(tokens), device=tokens.device)
    pull = teacher_weight + kl_beta
    for begin in range(0, len(tokens), chunk_size):
        part = slice(begin, begin + chunk_size)
        hidden = student.hidden[part].detach().requires_grad_(wants_gradient)
        logits = student.head(hidden)
        with torch.no_grad():
            log_q = _into_log_probs(logits.detach(), student.inverse_temperatures[part])
            log_teacher = _into_log_probs(teacher.head(teacher.hidden[part]), teacher.inverse_temperatures[part])
            gaps = None
            if reverse_kl:
                q = log_q.exp()
                gaps = (log_q - log_teacher).mul_(q)
                reverse[part] = gaps.sum(-1)
                gaps.addcmul_(q, -reverse[part, None])  # now the gradient of that KL in the scaled logits
            target = log_teacher.exp()
            entropy[part] = -log_teacher.mul_(target).sum(-1)
            cross_entropy[part] = -torch.mul(target, log_q, out=log_teacher).sum(-1)
            log_q_token[part] = log_q.gather(1, tokens[part, None])[:, 0]
            if not wants_gradient:
                continue
            outer = (scale[part] * student.inverse_temperatures[part])[:, None]
            soft = outer * pull
            hard = outer * token_weights[part, None]
            unit = (soft.abs() + hard.abs() + outer * reverse_kl).max().clamp(min=1e-20)  # keeps an fp16 head in range
            soft /= unit
            hard /= unit
            slope = log_q.exp_().mul_(soft + hard).addcmul_(target, -soft).scatter_add_(1, tokens[part, None], -hard)
            if gaps is not None:
                slope.addcmul_(gaps, outer / unit)
            torch.hardshrink(slope, _NEGLIGIBLE, out=slope)
        del log_teacher, target, gaps
        found = torch.autograd.grad(logits, [hidden, *parameters], slope)
        for gradient, addition in zip([gradients[0][part], *gradients[1:]], found, strict=True):
            gradient.addcmul_(addition, unit)
        del logits, log_q, slope, found
    kl = cross_entropy - entropy
    loss = teacher_weight * cross_entropy - token_weights * log_q_token + kl_beta * kl + reverse
    total = (scale * loss).sum()
    if wants_gradient:
        total = _KnownGradient.apply(total, gradients, student.hidden, *parameters)
    return TokenLosses(total, loss, cross_entropy, reverse if reverse_kl else kl)
