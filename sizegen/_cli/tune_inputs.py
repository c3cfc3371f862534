"""What `sizegen tune` times its calls on."""

import torch
from torch import Tensor

from sizegen._graph import Graph

_EDGES_PER_NODE = 8


class Inputs:
    """Random tensors for one call. Those made by `trained` get a gradient."""

    def __init__(self, tokens: int, heads: int, device: torch.device) -> None:
        self.tokens, self.heads, self.device = tokens, heads, device
        self.leaves: list[Tensor] = []
        self.generator = torch.Generator(device).manual_seed(0)

    def trained(self, *shape: int, dtype: torch.dtype = torch.float32, scale: float = 1) -> Tensor:
        values = torch.randn((self.heads, *shape), generator=self.generator, device=self.device)
        self.leaves.append((scale * values).to(dtype).requires_grad_())
        return self.leaves[-1]

    def points(self) -> Tensor:
        return torch.rand((self.tokens, 3), generator=self.generator, device=self.device)

    def graph(self) -> Graph:
        shape = (2, _EDGES_PER_NODE * self.tokens)
        return Graph(
            torch.randint(self.tokens, shape, generator=self.generator, device=self.device), self.tokens
        )
