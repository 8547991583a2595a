"""Exact distributions of tiny models, by enumeration. Nothing here uses the package's own maths."""

import itertools

import torch


def outputs(vocabulary, length, end=None):
    """Every output: `length` tokens, or fewer if the last is `end`."""
    rows = itertools.product(range(vocabulary), repeat=length)
    return sorted({row[: row.index(end) + 1] if end in row else row for row in rows})


@torch.no_grad()
def next_log_probs(model, prompt, rows, **kwargs):
    """(rows, length, vocabulary): the model's prediction before each token of each row."""
    width = max(map(len, rows))
    ids = torch.tensor([[*prompt, *row, *[0] * (width - len(row))] for row in rows])
    return model(ids, **kwargs).logits[:, len(prompt) - 1 : -1].double().log_softmax(-1)


def log_probs(model, prompt, rows, myopic_temperature=1.0, **kwargs):
    table = (next_log_probs(model, prompt, rows, **kwargs) / myopic_temperature).log_softmax(-1).tolist()
    sums = [sum(steps[i][token] for i, token in enumerate(row)) for row, steps in zip(rows, table, strict=True)]
    return torch.tensor(sums, dtype=torch.float64)


def log_target(reference, prompt, rows, temperature, length_cost=0.0):
    """Unnormalised."""
    return log_probs(reference, prompt, rows) / temperature - length_cost * torch.tensor([len(row) for row in rows])


def kl(log_p, log_q):
    log_p, log_q = log_p.log_softmax(0), log_q.log_softmax(0)
    return float((log_p.exp() * (log_p - log_q)).sum())


def distance(samples, rows, log_weights):
    """Total variation between the samples' frequencies and the weights."""
    index = {row: place for place, row in enumerate(rows)}
    counts = torch.bincount(torch.tensor([index[tuple(sample)] for sample in samples]), minlength=len(rows))
    return float((counts / len(samples) - log_weights.softmax(0)).abs().sum() / 2)


def cut(tokens, end):
    return tuple(tokens[: tokens.index(end) + 1] if end in tokens else tokens)
