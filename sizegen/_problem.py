"""One checked attention call, as the reference and the fused path both receive it."""

from typing import NamedTuple

from torch import Tensor, nn

from sizegen.rpe._base import Bias, BuiltIn


class Problem(NamedTuple):
    """Tokens of mass 0 have finite features here. Pooling gives the weighted sum; the caller divides it."""

    query: Tensor  # (*batch, H, L, E)
    key: Tensor  # (*batch, Hk, S, E), with Hk dividing H
    value: Tensor  # (*batch, Hk, S, Ev)
    mask: Tensor | None  # as many dimensions as the query; broadcasts to (*batch, H, L, S)
    built_in: list[BuiltIn]
    custom: list[Bias]
    scale: float
    causal: bool
    dropout: float  # in [0, 1)
    pool: bool
    # Broadcasts to (*batch, S). The largest in a sequence or segment is 1, or all are 0.
    key_mass: Tensor | None
    query_mass: Tensor | None  # the same, where L = S
    segments: Tensor | None  # (G + 1,) int64 on the CPU; `batch` is then empty

    def tensors(self) -> list[Tensor]:
        """The caller's tensors that the logits are known to read. Of a user's bias, those that it holds."""
        held = [self.query, self.key, self.value, self.mask]
        for bias in (*self.built_in, *self.custom):
            held += vars(bias).values()
            held += bias.parameters() if isinstance(bias, nn.Module) else ()
        return [tensor for tensor in held if isinstance(tensor, Tensor)]
