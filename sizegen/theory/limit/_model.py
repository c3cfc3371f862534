"""The limit transformer: causal, with periodic position embeddings and a relative bias of short reach."""

import math

import torch
from torch import Tensor, nn

from sizegen import rpe
from sizegen._attention import attention
from sizegen._checks import require_count

_LOGITS_AT_ONCE = 2**22


class LimitTransformer(nn.Module):
    """Maps tokens `(..., N)` to `(..., N, outputs)`, at any N. Positions count from 1.

    The input at position i is `embedding[x_i] + position[i mod period]`. Each layer adds attention, then a
    ReLU MLP, to the residual stream. A head's logit is `y_i . query_key y_j + bias[i - j]`, with a bias of 0
    for i - j > `window`.

    Args:
        precision: With None, the bias is multiplied by log i, and `sizegen.attention` runs the layer. With p
            bits, the whole logit is multiplied by log N, and weights of at most 2^-p of the largest become 0.

    Attributes:
        embedding, position: `(vocabulary, width)` and `(period, width)`.
        layers: Each has `query_key` and `value`, `(heads, width, width)`; `bias[h, t]`, for the key t places
            back; and its MLP's linear layers, `expand` and `contract`.
        readout: The linear layer that gives the outputs.
        vocabulary, period, window, precision: As given. `precision` may be changed.
    """

    def __init__(
        self,
        vocabulary: int,
        outputs: int = 1,
        *,
        layers: int = 1,
        heads: int = 1,
        width: int = 16,
        period: int = 1,
        window: int = 0,
        precision: int | None = None,
    ) -> None:
        super().__init__()
        sizes = {"vocabulary": vocabulary, "outputs": outputs, "layers": layers, "heads": heads}
        for name, size in {**sizes, "width": width, "period": period}.items():
            require_count(name, size)
        require_count("window", window, minimum=0)
        if precision is not None:
            require_count("precision", precision)
        self.vocabulary, self.period, self.window, self.precision = vocabulary, period, window, precision
        self.embedding = nn.Parameter(torch.randn(vocabulary, width) / width**0.5)
        self.position = nn.Parameter(torch.randn(period, width) / width**0.5)
        self.layers = nn.ModuleList(Layer(heads, width, window) for _ in range(layers))
        self.readout = nn.Linear(width, outputs)

    def forward(self, tokens: Tensor) -> Tensor:
        """The output at every position, each of which sees the tokens up to its own."""
        state = self._embed(tokens)
        for layer in self.layers:
            state = layer(state, self.precision)
        return self.readout(state)

    def last(self, tokens: Tensor) -> Tensor:
        """The output at the last position, `(..., outputs)`. The last layer then takes linear time."""
        state = self._embed(tokens)
        for depth, layer in enumerate(self.layers, 1):
            state = layer(state, self.precision, only_last=depth == len(self.layers))
        return self.readout(state[..., 0, :])

    def _check(self, tokens: Tensor) -> None:
        if tokens.dim() == 0 or tokens.numel() == 0 or tokens.is_floating_point():
            raise ValueError("tokens must be a non-empty integer tensor of shape (..., N)")
        if tokens.min() < 0 or tokens.max() >= self.vocabulary:
            raise ValueError(f"tokens must be from 0 to {self.vocabulary - 1}")

    def _embed(self, tokens: Tensor) -> Tensor:
        self._check(tokens)
        residues = torch.arange(1, tokens.shape[-1] + 1, device=tokens.device) % self.period
        return nn.functional.embedding(tokens.long(), self.embedding) + self.position[residues]


class Layer(nn.Module):
    """Attention, then an MLP; `LimitTransformer` describes the parameters."""

    def __init__(self, heads: int, width: int, window: int) -> None:
        super().__init__()
        self.query_key = nn.Parameter(torch.randn(heads, width, width) / width)
        self.value = nn.Parameter(torch.randn(heads, width, width) / (heads * width) ** 0.5)
        self.bias = nn.Parameter(torch.zeros(heads, window + 1))
        self.expand, self.contract = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, state: Tensor, precision: int | None, only_last: bool = False) -> Tensor:
        start = state.shape[-2] - 1 if only_last else 0
        keys = state.unsqueeze(-3).expand(*state.shape[:-2], len(self.bias), -1, -1)
        queries = keys[..., start:, :] @ self.query_key
        if precision is None:
            bias = _TimesLogPosition(self._offset(start))
            mixed = attention(queries, keys, keys, is_causal=not only_last, scale=1.0, bias=bias)
        else:
            mixed = self._attend_rounded(queries, keys, start, precision)
        state = state[..., start:, :] + torch.einsum("...hnd,hde->...ne", mixed, self.value)
        return state + self.contract(self.expand(state).relu())

    def _offset(self, start: int) -> rpe.Offset:
        # The first column is the 0 that distant keys are clamped to. Later keys are never seen.
        table = nn.functional.pad(self.bias.flip(1), (1, self.bias.shape[1]))
        return rpe.Offset(table, query_start=start)

    def _attend_rounded(self, queries: Tensor, keys: Tensor, start: int, precision: int) -> Tensor:
        length, offset, parts = keys.shape[-2], self._offset(start), []
        positions = torch.arange(length, device=keys.device)
        step = max(1, _LOGITS_AT_ONCE // keys[..., 0].numel())
        for first in range(0, length - start, step):
            rows = slice(first, min(first + step, length - start))
            logits = queries[..., rows, :] @ keys.mT + offset.block(rows, slice(0, length))
            logits = (logits * math.log(length)).masked_fill(
                positions > positions[start:][rows, None], -math.inf
            )
            too_small = logits - logits.amax(-1, keepdim=True) <= -precision * math.log(2)
            parts.append(logits.masked_fill(too_small, -math.inf).softmax(-1) @ keys)
        return torch.cat(parts, -2)


class _TimesLogPosition(rpe.Bias):
    """Without this factor, the growing number of distant keys would drown any fixed bias."""

    def __init__(self, offset: rpe.Offset) -> None:
        self.offset = offset

    def block(self, rows: slice, cols: slice) -> Tensor:
        bias = self.offset.block(rows, cols)
        row = torch.arange(rows.start, rows.stop, device=bias.device)
        return bias * (row + self.offset.query_start + 1).to(bias.dtype).log()[:, None]
