"""The model of Alokhina and Li (arXiv 2512.12805): attention with an RPE, mean pooling, a two-layer MLP."""

import functools

import torch
from torch import Tensor, nn

from sizegen._attention import attention
from sizegen.domains import Tokens
from sizegen.experiments._model.rpe_choices import Encoding

WIDTH = 16


class CappedTransformer(nn.Module):
    """Maps tokens to a vector of `WIDTH` numbers; on a quadrature rule it is the continuous model.

    Logits are `(Wq x_i) . (Wk x_j) + bias_ij`, unscaled. There is one head and no residual path. Weights are
    drawn with `generator`, a CPU one, and start on their bounds: each matrix has spectral norm `cap`, and so
    has each layer's largest encoding parameter. After an optimiser step, `project` restores the bounds.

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
        copies: int | None = None,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        self.encoding, self.cap, self.backend = encoding, cap, backend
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
        state = tokens.features[None]  # (heads, n, width)
        layers = zip(self.queries, self.keys, self.values, self.biases, strict=True)
        for depth, (query, key, value, parameters) in enumerate(layers, 1):
            attend = functools.partial(
                attention,
                scale=1.0,
                bias=self.encoding.bias(tokens, torch.atleast_2d(parameters)),
                weights=tokens.weights,
                pool="mean" if depth == len(self.biases) else None,
                backend=self.backend,
            )
            if state.shape[-1] < WIDTH:  # the same function, with the n^2 part in fewer dimensions
                state = _rows(attend(state @ (query.mT @ key), state, state)) @ value.mT
            else:
                state = _rows(attend(state @ query.mT, state @ key.mT, state @ value.mT))
        output = torch.relu(state @ self.hidden.mT) @ self.output.mT
        return output.reshape(self.output.shape[:-1])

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
