"""The summands of the logits that no kernel computes. Plain torch makes them, one block of pairs at a time."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from sizegen._bias import Bias, Layout, flatten_batch, per_pair
from sizegen._checks import require_broadcast, require_device


class Unfused(Protocol):
    """A `Term` is one, too."""

    def block(self, rows: slice, cols: slice) -> Tensor:
        """Broadcastable to `(B, H, rows, cols)`, with four dimensions."""

    def tensors(self) -> list[Tensor]:
        """Those that it is known to read."""


class UsersBias(NamedTuple):
    source: Bias
    layout: Layout

    def block(self, rows: slice, cols: slice) -> Tensor:
        block, layout = self.source.block(rows, cols), self.layout
        name = f"the result of {type(self.source).__name__}.block"
        if not isinstance(block, Tensor) or block.dtype == torch.bool or block.is_complex():
            raise TypeError(f"{name} must be a tensor of real numbers; -inf hides a pair")
        require_device(name, block, layout)
        shape = (*layout.batch, layout.heads, rows.stop - rows.start, cols.stop - cols.start)
        require_broadcast(name, block.shape, shape, "(..., H, rows, cols)")
        return flatten_batch(block, layout.batch, 3)

    def tensors(self) -> list[Tensor]:
        held = list(vars(self.source).values())
        held += self.source.parameters() if isinstance(self.source, torch.nn.Module) else ()
        return [tensor for tensor in held if isinstance(tensor, Tensor)]


class BroadcastMask(NamedTuple):
    """A mask that flattening the batch, or rounding it to float32, would expand whole."""

    mask: Tensor
    batch: tuple[int, ...]

    def block(self, rows: slice, cols: slice) -> Tensor:
        return flatten_batch(per_pair().take(self.mask, rows, cols), self.batch, 3)

    def tensors(self) -> list[Tensor]:
        return [self.mask]
