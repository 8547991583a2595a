"""Rows of tokens as one tree, in which a beginning that several rows share is held once."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ..lm.model_attention import run_tokens
from ..lm.model_policy import Policy


@dataclass
class TokenTree:
    """Nodes are numbered depth first, so that neighbours share their ancestors. Rows at two temperatures share none."""

    tokens: list[int]
    temperatures: list[float]
    paths: list[np.ndarray]  # for each node, its ancestors from the root on, and last itself
    nodes: Tensor  # (rows, length), on the CPU: the node of each token of the rows, or -1 where it was masked

    @classmethod
    def of(cls, input_ids: Tensor, mask: Tensor, temperatures: Tensor) -> Self:
        kept = mask.cpu().bool()
        rows = [
            (temperature, row[keep].tolist())
            for temperature, row, keep in zip(temperatures.tolist(), input_ids.cpu(), kept, strict=True)
        ]
        tree = cls([], [], [], torch.full(kept.shape, -1))
        known: dict[tuple[float, int, int], int] = {}
        for index in sorted(range(len(rows)), key=rows.__getitem__):
            temperature, tokens = rows[index]
            path = np.empty(len(tokens), dtype=np.int64)
            node = -1
            for depth, token in enumerate(tokens):
                node = known.setdefault((temperature, node, token), len(known))
                path[depth] = node
                if node == len(tree.tokens):
                    tree.tokens.append(token)
                    tree.temperatures.append(temperature)
                    tree.paths.append(path[: depth + 1])
            tree.nodes[index, kept[index]] = torch.from_numpy(path)
        return tree

    def hidden_states(self, policy: Policy) -> Tensor:
        """What the output layer reads after each node, (nodes, width), from one pass."""
        return run_tokens(policy, self.tokens, self.paths, self.temperatures)
