"""The model of Alokhina and Li (arXiv 2512.12805): attention with an RPE, mean pooling, a two-layer MLP."""

import functools

import torch
from torch import Tensor, nn
from torch.nn import functional

from sizegen._attention import attention
from sizegen.domains import Tokens
from sizegen.experiments._model.rpe_choices import Encoding

WIDTH = 16


class CappedTransformer(nn.Module):
    """Maps tokens to a vector of `WIDTH` numbers; on a quadrature rule it is the continuous model.

    Logits are `(Wq x_i) . (Wk x_j) + bias_ij`, unscaled. There is one head. Weights are
    drawn with `generator`, a CPU one, and start on their bounds: each matrix has spectral norm `cap`, and so
    has each layer's largest encoding parameter. After an optimiser step, `project` restores the bounds.

    With `residual`, each layer adds to its input, which is padded with zeros or cut to `WIDTH` columns.

    With `copies`, that many independent models run as the heads of one call, and every parameter and the
    output gain that leading dimension.
    """

    def __init__(
        self,
        num_features: int,
        encoding: Encoding,
        generator: torch.Generator,
        *,
        cap: float = 1.0,
        depth: int = 1,
        residual: bool = False,
        copies: int | None = None,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        self.encoding, self.cap, self.residual, self.backend = encoding, cap, residual, backend
        leading = () if copies is None else (copies,)

        def draw(*shape: int) -> nn.Parameter:
            values = torch.randn(leading + shape, generator=generator, dtype=torch.float64)
            if len(shape) == 2:
                values *= cap / torch.linalg.matrix_norm(values, 2, keepdim=True)
            elif values.numel():
                values *= cap / values.abs().amax(-1, keepdim=True)
            return nn.Parameter(values.float())

        # The encoding's parameters are drawn last, so that models with different encodings share the rest.
        widths = [num_features] + [WIDTH] * (depth - 1)
        self.hidden, self.output = draw(WIDTH, WIDTH), draw(WIDTH, WIDTH)
        self.queries = nn.ParameterList(draw(WIDTH, width) for width in widths)
        self.keys = nn.ParameterList(draw(WIDTH, width) for width in widths)
        self.values = nn.ParameterList(draw(WIDTH, width) for width in widths)
        self.biases = nn.ParameterList(draw(encoding.num_parameters) for _ in widths)

    def forward(self, tokens: Tokens) -> Tensor:
        return self._read_out(self._layer(-1, self.last_input(tokens), tokens, pool="mean"))

    def control(self, tokens: Tokens) -> Tensor:
        """The output if attention were uniform: with no query, key or encoding."""
        state = _mean(tokens.features[None].double(), tokens).float()
        for value in self.values:
            state = state @ value.mT + (_widened(state) if self.residual else 0)
        return self._read_out(state)

    def last_input(self, tokens: Tokens) -> Tensor:
        """The tokens as they enter the last layer, `(copies, n, width)`."""
        state = tokens.features[None]
        for index in range(len(self.values) - 1):
            state = self._layer(index, state, tokens)
        return state

    def _layer(self, index: int, state: Tensor, tokens: Tokens, pool: str | None = None) -> Tensor:
        query, key, value = self.queries[index], self.keys[index], self.values[index]
        attend = functools.partial(
            attention,
            scale=1.0,
            bias=self.encoding.bias(tokens, torch.atleast_2d(self.biases[index])),
            weights=tokens.weights,
            pool=pool,
            backend=self.backend,
        )
        if state.shape[-1] < WIDTH:  # the same function, with the n^2 part in fewer dimensions
            update = _rows(attend(state @ (query.mT @ key), state, state)) @ value.mT
        else:
            update = _rows(attend(state @ query.mT, state @ key.mT, state @ value.mT))
        return update + _widened(_mean(state, tokens) if pool else state) if self.residual else update

    def _read_out(self, pooled: Tensor) -> Tensor:
        return (torch.relu(pooled @ self.hidden.mT) @ self.output.mT).reshape(self.output.shape[:-1])

    @torch.no_grad()
    def project(self) -> None:
        """Moves to the nearest weights within the cap, by exact SVD: power iteration lets norms escape."""
        for parameters in self.biases:
            parameters.clamp_(-self.cap, self.cap)
        for matrix in (self.hidden, self.output, *self.queries, *self.keys, *self.values):
            left, singular, right = torch.linalg.svd(matrix.cpu().double(), full_matrices=False)
            matrix.copy_(left * singular.clamp(max=self.cap)[..., None, :] @ right)


def require_visible_output(cap: float, depth: int = 1) -> None:
    """The output is at most cap^(depth + 2). Below the range of float32, every error would read as zero."""
    if cap < (least := torch.finfo(torch.float32).tiny ** (1 / (depth + 2))):
        raise ValueError(
            f"cap must be at least {least:.2g} at depth {depth}, or the output underflows; got {cap}"
        )


def _rows(attended: Tensor) -> Tensor:
    """A pooled output, `(heads, width)`, as one token."""
    return attended.reshape(len(attended), -1, attended.shape[-1])


def _mean(state: Tensor, tokens: Tokens) -> Tensor:
    if tokens.weights is None:
        return state.mean(-2, keepdim=True)
    return (tokens.weights / tokens.weights.sum()).to(state.dtype)[None] @ state


def _widened(state: Tensor) -> Tensor:
    return functional.pad(state, (0, WIDTH - state.shape[-1]))
