"""One layer of `Transformer`. The names of its submodules are keys of stored `state_dict`s."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.functional import dropout, gelu, layer_norm

from sizegen._attention import attention
from sizegen.nn import _tokens
from sizegen.nn._bounded import _BoundedLinear
from sizegen.rpe import Bias


class Context(NamedTuple):
    """What every layer of one forward pass shares."""

    inputs: dict[str, Any]  # of the encodings
    weights: Tensor | None
    ptr: Tensor | None
    backend: str
    score_mod: Callable[..., Tensor] | None
    mask_mod: Callable[..., Tensor] | None


def input_names(encoding: nn.Module) -> Any:
    return getattr(encoding, "inputs", ())


class _Attention(nn.Module):
    def __init__(
        self,
        width: int,
        heads: int,
        encodings: list[nn.Module],
        rate: float,
        cap: float | None,
        rank: int | None,
    ) -> None:
        super().__init__()
        self._heads, self._rate = heads, rate
        self.query, self.key, self.value, self.output = (
            _BoundedLinear(width, width, cap, rank=rank, bias=False) for _ in range(4)
        )
        self.encodings = nn.ModuleList(encodings)

    def forward(self, state: Tensor, context: Context, pool: str | None) -> Tensor:
        query, key, value = (
            _tokens.split_heads(project(state), self._heads) for project in (self.query, self.key, self.value)
        )
        heads = attention(
            query,
            key,
            value,
            dropout_p=self._rate if self.training else 0.0,
            bias=self._bias(context.inputs),
            pool=pool,
            weights=context.weights,
            ptr=context.ptr,
            score_mod=context.score_mod,
            mask_mod=context.mask_mod,
            backend=context.backend,
        )
        return self.output(heads.flatten(-2) if pool else _tokens.join_heads(heads))

    def _bias(self, inputs: dict[str, Any]) -> Bias | None:
        total = None
        for encoding in self.encodings:
            own = encoding(**{name: inputs[name] for name in input_names(encoding)})
            if not isinstance(own, Bias):
                raise TypeError(
                    f"{type(encoding).__name__} must return a sizegen.rpe.Bias, not {type(own).__name__}"
                )
            total = own if total is None else total + own
        return total


class _MLP(nn.Module):
    def __init__(
        self, in_features: int, width: int, out_features: int, rate: float, cap: float | None
    ) -> None:
        super().__init__()
        self._rate = rate
        self.hidden = _BoundedLinear(in_features, width, cap)
        self.output = _BoundedLinear(width, out_features, cap)

    def forward(self, state: Tensor) -> Tensor:
        return self.output(dropout(gelu(self.hidden(state)), self._rate, self.training))


class _Layer(nn.Module):
    """The MLP of the last layer is the readout, so nothing is added to it."""

    def __init__(self, attention: _Attention, mlp: _MLP, *, norm: bool, residual: bool, last: bool) -> None:
        super().__init__()
        self.attention, self.mlp = attention, mlp
        self._norm, self._residual, self._last = norm, residual, last

    def forward(self, state: Tensor, context: Context, pool: str | None = None) -> Tensor:
        update = self.attention(self._normed(state), context, pool)
        if self._residual:
            update = update + (_tokens.pooled(state, pool, context.weights, context.ptr) if pool else state)
        output = self.mlp(self._normed(update))
        return update + output if self._residual and not self._last else output

    def _normed(self, state: Tensor) -> Tensor:
        return layer_norm(state, state.shape[-1:]) if self._norm else state
