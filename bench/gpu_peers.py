"""One biased attention problem on a GPU, for sizegen and for its peers.

The peers get every advantage that leaves them exact. Shortest paths reach them precomputed. FlexAttention's
gradient atomics are spread over 1,024 copies of the table. SDPA's backward pass stops at the dense bias.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.functional import scaled_dot_product_attention

import sizegen
from sizegen import rpe

HEADS, SIZE, REACH, CAP, DEGREE, COPIES = 8, 64, 128, 16, 16, 1024
COLUMNS = {"distance": 1, "offset": 2 * REACH + 1, "shortest-path": CAP + 2}
Attend = Callable[[], Tensor]


class Workload:
    def __init__(self, encoding: str, n: int) -> None:
        torch.manual_seed(0)
        self.encoding, self.n = encoding, n
        shape = (1, HEADS, n, SIZE)
        self.features = [
            torch.randn(shape, device="cuda", dtype=torch.bfloat16, requires_grad=True) for _ in "qkv"
        ]
        self.table = torch.randn(HEADS, COLUMNS[encoding], device="cuda", requires_grad=True)
        self.points = torch.rand(n, 3, device="cuda")
        if encoding == "shortest-path":
            self.graph = sizegen.Graph(torch.randint(n, (2, n * DEGREE // 2), device="cuda"), n)

    def ours(self, pool: str | None = None) -> Attend:
        def attend() -> Tensor:
            if self.encoding == "distance":
                bias: rpe.Bias = rpe.Distance(self.points, self.table[:, 0])
            elif self.encoding == "offset":
                bias = rpe.Offset(self.table)
            else:
                bias = rpe.ShortestPath(self.graph, self.table)
            return sizegen.attention(*self.features, bias=bias, pool=pool, backend="triton")

        return attend

    def unbiased(self) -> Attend:
        return lambda: scaled_dot_product_attention(*self.features)

    @functools.cached_property
    def hops(self) -> Tensor:
        blocks = torch.arange(self.n, device="cuda").split(4096)
        distances = (self.graph.shortest_paths(sources) for sources in blocks)
        return torch.cat([d.clamp(max=CAP).masked_fill(d < 0, CAP + 1).to(torch.uint8) for d in distances])

    def formula(self) -> Callable[..., Tensor]:
        """The bias of pair (i, j), given a function that reads a column of the head's table."""
        x, y, z = self.points.T.contiguous()
        hops = self.hops if self.encoding == "shortest-path" else None
        return {
            "distance": lambda read, i, j: (
                read(0) * ((x[i] - x[j]) ** 2 + (y[i] - y[j]) ** 2 + (z[i] - z[j]) ** 2).sqrt()
            ),
            "offset": lambda read, i, j: read((j - i).clamp(-REACH, REACH) + REACH),
            "shortest-path": lambda read, i, j: read(hops[i.long(), j.long()].int()),
        }[self.encoding]

    def flex(self) -> Attend:
        formula, compiled = self.formula(), torch.compile(flex_attention, dynamic=False)

        def attend() -> Tensor:
            if not torch.is_grad_enabled():
                table = self.table.detach()
                return compiled(
                    *self.features, lambda s, b, h, i, j: s + formula(lambda c: table[h, c], i, j)
                )
            tables = self.table.expand(COPIES, -1, -1).contiguous()
            return compiled(
                *self.features, lambda s, b, h, i, j: s + formula(lambda c: tables[i % COPIES, h, c], i, j)
            )

        return attend

    def dense(self) -> Attend:
        formula = self.formula()

        @torch.compile(dynamic=False)
        def build(table: Tensor) -> Tensor:
            h, index = torch.arange(HEADS, device="cuda")[:, None, None], torch.arange(self.n, device="cuda")
            return formula(lambda c: table[h, c], index[:, None], index[None, :]).to(torch.bfloat16)[None]

        def attend() -> Tensor:
            bias = build(self.table.detach()).requires_grad_(torch.is_grad_enabled())
            return scaled_dot_product_attention(*self.features, bias)

        return attend


def assert_same(result: Tensor, expected: Tensor) -> None:
    """To within a few roundings of bfloat16."""
    error = (result.float() - expected.float()).norm()
    assert error < 4 * torch.finfo(torch.bfloat16).eps * expected.float().norm()


def step(attend: Attend, backward: bool) -> Callable[[], Tensor]:
    """One pass, finished on the device."""

    def run() -> Tensor:
        with torch.set_grad_enabled(backward):
            output = attend()
        if backward:
            output.backward(output.detach())
        torch.cuda.synchronize()
        return output.detach()

    return run
