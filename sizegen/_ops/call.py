"""What a fast back end is asked to compute: one block of query rows, in one canonical layout.

Everything here has been checked. Sizes: B batch, H query heads, L rows of this block, S keys. A size written
`B|1` may be 1 and is then broadcast. Any tensor may have any strides. No size is 0.

With segments, B is 1, and row `first_row + i` sees only the keys of its own segment. Positions (for causality
and offsets) and the columns of panels then count from that segment's start, and W, a panel's width, is at
least the longest segment that the block touches. Without segments, W is S.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple, Protocol

from torch import Tensor


class Kind(IntEnum):
    """The kinds of summand in a logit, each with its `Term.tensors`. They are float32 unless noted."""

    # (values (B|1, H|1, L|1, W|1),): added as it is. float32, float16 or bfloat16; or bool, False hiding a pair.
    DENSE = 0
    # (weight (H|1, 1), query points (B|1, L, c), key points (B|1, S, c))
    DISTANCE = 1
    # (table (H|1, T), query points, key points). T >= 2, and `Term.number` is the cutoff.
    RADIAL = 2
    # (table (H|1, 2R + 1),). `Term.number`, an int of either sign, is added to the row's position.
    OFFSET = 3
    # (left (B|1, H|1, L, r), right (B|1, H|1, S, r))
    LOW_RANK = 4
    # (table (H|1, T), panel (L, W)). The panel, uint8 or int32, holds the table's column for each pair.
    HOPS = 5
    # (weight (H|1, steps), panel (steps, L, W)). The panel holds n P^k.
    WALKS = 6
    # (weight (H|1, steps), places (L,) int64, starts (steps, bands, T) int64, entries (E, 2) int32): WALKS as a
    # list for each tile of 64 x 64 pairs. CPU only, and all but the weight are contiguous. Row i is lane
    # places[i] % 64 of band places[i] // 64, and a segment's rows have consecutive places. Tile t of a band
    # and step is entries starts[step, band, t] to starts[step, band, t + 1]. An entry is a cell,
    # 64 * (column % 64) + lane, and the bits of a float32. A pair's value is the sum of its entries.
    TILED_WALKS = 7
    # These two never reach a back end: `encodings` turns them into panels, block by block.
    GRAPH_HOPS = 8  # (table, *adjacency)
    GRAPH_WALKS = 9  # (weight, steps (int64, on the CPU), *adjacency)


class Term(NamedTuple):
    kind: Kind
    tensors: tuple[Tensor, ...]
    number: float = 0


@dataclass(frozen=True)
class Call:
    """The logit of a pair is `scale * q.k + log_mass_j`, plus every term. A kind may occur several times.

    A pair is hidden by causality, by a bool term, by a logit of -inf, by a `log_mass` of -inf or by a
    `row_weight` of 0. The last two hold even where a DENSE term has NaN; the other inputs of such tokens are
    finite. A row with every pair hidden outputs zero, and gives and gets no gradient.
    """

    query: Tensor  # (B, H, L, E); float32, float16 or bfloat16, as key and value are
    key: Tensor  # (B, Hk, S, E); query head h reads head h // (H // Hk)
    value: Tensor  # (B, Hk, S, Ev)
    terms: tuple[Term, ...]
    scale: float
    causal: bool
    first_row: int  # of this block, in the whole problem
    log_mass: Tensor | None  # (B|1, S) float32, at most 0
    row_weight: Tensor | None  # (B|1, L) float32 in [0, 1]: each row's weight in the pooled sum; None means 1
    segments: (
        Tensor | None
    )  # (G + 1,) int64 bounds over all S tokens, always on the CPU; a segment may be empty
    dropout: float  # in [0, 1)
    seed: Tensor | None  # (1,) int64. The dropout mask depends on it and on (b, h, first_row + i, j) alone.


class Rows(NamedTuple):
    """What the forward pass knows of each row, and the backward pass reads."""

    output: Tensor  # (B, H, L, Ev): the query's dtype, or float32 when pooling
    # (2, B, H, L) float32: the largest logit and the reciprocal of the row's sum, in units that the back end
    # chooses. One log-sum-exp would lose the sum beside a logit of finfo.min.
    statistics: Tensor


class Gradients(NamedTuple):
    """float32 buffers that the backward pass adds into, shaped as their inputs; None where none is wanted."""

    query: Tensor | None
    key: Tensor | None
    value: Tensor | None
    terms: tuple[tuple[Tensor | None, ...], ...]


class Backend(Protocol):
    """A module with these functions. Under `torch.use_deterministic_algorithms`, results repeat bit for bit."""

    READS_TILED_WALKS: bool

    def forward(self, call: Call, rows: Rows | None, pooled: Tensor | None) -> None:
        """Fill `rows`, and add the row-weighted sum of outputs into float32 `pooled`, (B or G, H, Ev)."""

    def backward(self, call: Call, rows: Rows, upstream: Tensor, into: Gradients) -> None:
        """`upstream` is the gradient of `rows.output`, or, when it has three dimensions, of `pooled`."""

    def scratch_per_row(self, call: Call, into: Gradients) -> int:
        """Bytes a row that `backward` needs beyond a few copies of its inputs; this bounds a block's rows."""
