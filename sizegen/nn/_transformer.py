"""A transformer over sets of any size, after Alokhina and Li (arXiv 2512.12805)."""

import copy
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn

from sizegen._attention import require_backend
from sizegen._checks import require_count, require_pool, require_positive, require_rate, require_tensor
from sizegen._modes import uncompiled
from sizegen.nn import _pyg, _tokens
from sizegen.nn._bounded import _BoundedLinear
from sizegen.nn._layer import _MLP, Context, _Attention, _Layer, input_names


class Transformer(nn.Module):
    """A linear embedding, then `depth` layers, each of attention with an RPE and a two-layer MLP.

    The last MLP is the readout. With `pool="mean"` it reads the mean over tokens, which the last attention
    takes inside its kernel. With `pool="sum"` it reads each token, and the results are added up, so that they
    grow with the input as an energy does. The paper's model is
    `depth=1, num_heads=1, cap=1, norm=False, residual=False`.

    Args:
        in_features: Of each token.
        width: Of the hidden state, which the heads divide among them.
        out_features: Of the result.
        depth: The number of layers.
        num_heads: Of each attention. An encoding is for that many heads, or for 1.
        encodings: A module such as `sizegen.nn.ShortestPath`, or several, to be summed. Each layer gets a copy.
            Your own must return a `sizegen.rpe.Bias`, and name its forward's arguments in a tuple `inputs`.
        mlp_width: By default twice `width`.
        dropout: The rate on attention weights and in the MLPs.
        cap: A bound on the spectral norm of every matrix, apart from the encodings' parameters.
        rank: A bound on the rank of the query, key, value and output projections.
        norm: Whether to normalise the input of each attention and MLP. There is no gain, which would undo the cap.
        residual: Whether each attention and MLP adds to the state, or replaces it.
        pool: `"mean"` or `"sum"` for one result a sequence or graph, None for one a token.
        backend: As in `sizegen.attention`. It is an attribute too, which may be set later.
    """

    def __init__(
        self,
        in_features: int,
        width: int,
        out_features: int,
        *,
        depth: int = 2,
        num_heads: int = 4,
        encodings: nn.Module | Iterable[nn.Module] = (),
        mlp_width: int | None = None,
        dropout: float = 0.0,
        cap: float | None = None,
        rank: int | None = None,
        norm: bool = True,
        residual: bool = True,
        pool: str | None = "mean",
        backend: str = "auto",
    ) -> None:
        super().__init__()
        require_count("in_features", in_features)
        require_count("out_features", out_features)
        require_count("depth", depth)
        if require_count("width", width) % require_count("num_heads", num_heads):
            raise ValueError(f"width must be a multiple of num_heads, {num_heads}, not {width}")
        require_rate("dropout", dropout)
        require_pool(pool)
        mlp_width = 2 * width if mlp_width is None else require_count("mlp_width", mlp_width)
        cap = None if cap is None else require_positive("cap", cap)
        rank = None if rank is None else require_count("rank", rank)
        encodings = _checked_encodings(encodings)

        self.backend, self._pool = require_backend(backend), pool
        self._input_names = sorted({name for encoding in encodings for name in input_names(encoding)})
        self.embedding = _BoundedLinear(in_features, width, cap)
        self.layers = nn.ModuleList(
            _Layer(
                _Attention(width, num_heads, copy.deepcopy(encodings), dropout, cap, rank),
                _MLP(width, mlp_width, out_features if index == depth - 1 else width, dropout, cap),
                norm=norm,
                residual=residual,
                last=index == depth - 1,
            )
            for index in range(depth)
        )

    def forward(
        self,
        x: Any,
        *,
        weights: Tensor | None = None,
        ptr: Tensor | None = None,
        score_mod: Callable[..., Tensor] | None = None,
        mask_mod: Callable[..., Tensor] | None = None,
        **inputs: Any,
    ) -> Tensor:
        """`(*batch, out_features)`, or `(G, out_features)` with `ptr`; unpooled, a row for each token.

        Args:
            x: `(*batch, n, in_features)`, or `(total, in_features)` with `ptr`. Or a PyG `Data` or `Batch`, which
                supplies `x`, `ptr`, the `graph`, `points` (its `pos`) and any other input that is not given.
            weights: Token masses, as in `sizegen.attention`.
            ptr: The bounds of a ragged batch.
            score_mod: As in `sizegen.attention`, for every layer.
            mask_mod: Likewise.
            inputs: What the encodings read: `points=`, `graph=`, `factors=`, or what your own name.
        """
        missing = [name for name in self._input_names if inputs.get(name) is None]
        unused = [
            name for name, given in inputs.items() if name not in self._input_names and given is not None
        ]
        if unused:
            raise TypeError(f"no encoding of this model reads {unused[0]}=; they read {self._input_names}")
        if not isinstance(x, Tensor):
            x, bounds, found = uncompiled(_pyg.unpack)(x, missing)
            ptr, inputs = bounds if ptr is None else ptr, inputs | found
        elif missing:
            raise TypeError(f"an encoding of this model needs {missing[0]}=")
        require_tensor("x", x, "(*batch, n, in_features)", 2)
        if not x.is_floating_point():
            raise TypeError(
                f"x must be floating-point, not {x.dtype}; embed or one-hot encode categories first"
            )
        if x.shape[-1] != self.embedding.in_features:
            raise ValueError(f"x has {x.shape[-1]} features, but in_features is {self.embedding.in_features}")
        if ptr is not None and x.dim() != 2:
            raise ValueError(f"with ptr, x must have shape (total, in_features), not {tuple(x.shape)}")

        state = self.embedding(_tokens.without_padding(x, weights))
        context = Context(inputs, weights, ptr, self.backend, score_mod, mask_mod)
        for index, layer in enumerate(self.layers, 1):
            state = layer(
                state, context, "mean" if self._pool == "mean" and index == len(self.layers) else None
            )
        if self._pool == "mean":
            return state
        state = _tokens.without_padding(state, weights)
        return state if self._pool is None else _tokens.pooled(state, self._pool, weights, ptr)

    def matrices(self) -> dict[str, Tensor]:
        """Each `(outputs, inputs)` matrix as it is applied, within the cap and the rank limit, by its module's name."""
        return {
            name: module._matrix()
            for name, module in self.named_modules()
            if isinstance(module, _BoundedLinear)
        }


def _checked_encodings(encodings: Any) -> list[nn.Module]:
    listed = list(encodings) if isinstance(encodings, Iterable) else [encodings]
    for encoding in listed:
        if not isinstance(encoding, nn.Module):
            raise TypeError(f"encodings must be modules, such as sizegen.nn.Distance(4), not {encoding!r}")
        names = input_names(encoding)
        if isinstance(names, str) or {"x", "weights", "ptr", "score_mod", "mask_mod"} & set(names):
            raise ValueError(
                f"{type(encoding).__name__}.inputs must be a tuple of names other than x, weights, ptr, "
                f"score_mod and mask_mod, not {names!r}"
            )
    return listed
