"""The structures that the kernels take. Triton flattens them into scalar arguments.

A structure that holds others ends with `end`, always 1. Without a constant in last place, Triton 3.6 forgets
the constants of the inner structures (strides of 1, say) on entering a loop. Nor can it compare a structure that
holds None with None.

Triton compiles anew whenever an integer in a structure becomes 1 or a multiple of 16, or stops being one. So
whatever varies from call to call travels as an odd number above 1, from `coded`, and is then `decoded`.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

LOG2_E = tl.constexpr(1.4426950408889634)
INFINITY = tl.constexpr(float("inf"))
RUN = tl.constexpr(16)  # keys whose entries in a per-pair operand can be loaded at once


def coded(number: int) -> int:
    return 2 * number + 3 if number >= 0 else 2 * number + 1


@triton.jit
def decoded(number: tl.tensor) -> tl.tensor:
    return (number >> 1) - (number > 0).to(tl.int32)


class View(NamedTuple):
    """A (batch, head, token, column) tensor and its strides, which are 0 where it is broadcast."""

    data: Any
    batch: int
    head: int
    token: int
    column: int


class CodedView(NamedTuple):
    """A View whose strides are odd: 2 s + 3 for the first two, and 2 s - 1, which keeps a 1, for the others."""

    data: Any
    batch: int
    head: int
    token: int
    column: int
    end: int = 1


def view(tensor: Tensor, *, aligned: bool = False) -> Any:
    """Of a tensor that is per head, `(H, columns)`; per token, `(B, H, tokens)`; or has all four dimensions.

    Only if it is `aligned` at every length may the compiler see its strides. Of the others, it learns just which
    of the last two is 1.
    """
    shape, strides = tensor.shape, tensor.stride()
    if len(shape) == 2:
        return CodedView(tensor, 3, 3 if shape[0] == 1 else 2 * strides[0] + 3, -1, 2 * strides[1] - 1)
    batch, head, token = 0 if shape[0] == 1 else strides[0], 0 if shape[1] == 1 else strides[1], strides[2]
    column = 0 if len(shape) == 3 or shape[3] == 1 else strides[3]
    if aligned:
        return View(tensor, batch, head, 0 if shape[2] == 1 else token, column)
    return CodedView(tensor, 2 * batch + 3, 2 * head + 3, 2 * token - 1, 2 * column - 1)


def view_in_runs(panel: Tensor) -> View:
    """Of `(1, 1, rows, keys)`, with each row aligned and padded to whole runs. A GPU's panels are made so."""
    (rows, keys), (stride, step) = panel.shape[2:], panel.stride()[2:]
    width = -(-keys // RUN.value) * RUN.value
    end = (panel.storage_offset() + (rows - 1) * stride + width) * panel.itemsize
    if step != 1 or (stride | panel.data_ptr()) % RUN.value or end > panel.untyped_storage().nbytes():
        padded, stride = panel.new_empty(rows, width), width
        padded[:, :keys] = panel[0, 0]
        panel = padded
    return View(panel.as_strided((rows, width), (stride, 1)), 0, 0, stride, 1)


@triton.jit
def strides_of(view: View) -> tl.tuple:
    if len(view) == 5:
        return view.batch, view.head, view.token, view.column
    else:
        return (view.batch >> 1) - 1, (view.head >> 1) - 1, (view.token >> 1) + 1, (view.column >> 1) + 1


class Packing(NamedTuple):
    """What a term's `pack` may know of the call."""

    unit: float
    whole: bool
    ragged: bool
    in_runs: bool  # each tile's keys are consecutive, and start a whole number of runs into a panel's row

    def pair_view(self, tensor: Tensor) -> View:
        """With whole tiles, per-pair operands are aligned. Unlike a per-token one, they may be shared by all rows."""
        own = view(tensor, aligned=self.whole)
        return own._replace(token=-1) if not self.whole and tensor.shape[2] == 1 else own


class Inputs(NamedTuple):
    query: View
    key: View
    value: View
    terms: tuple[Any, ...]  # each term's `Operands`
    log_mass: View | None
    row_weight: View | None
    seed: Any
    scale: float
    dropout_threshold: int  # coded; a pair is kept when its 29 random bits reach this
    dropout_gain: float
    heads_per_key: int  # coded
    end: int = 1


class Softmax(NamedTuple):
    """`Softmax` of sizegen/_attention/call.py."""

    output: View
    statistics: (
        View  # two columns: the largest logit, +inf if no key is visible; and the reciprocal of the sum
    )
    end: int = 1


class Lists(NamedTuple):
    """The rest of a `Plan` that has lists. Every integer is coded, and a list that is not there is never read."""

    outer_order: Any
    inner_order: Any
    visits: Any
    width_bits: int
    tiles_by_batch: int  # strides
    tiles_by_head: int
    outer_by_batch: int
    inner_by_batch: int


class Work(NamedTuple):
    """How programs map to work. Every integer is coded."""

    plan: Any  # `Plan.tiles`, of sizegen/_attention/plan.py
    lists: Any  # `Lists`, or None
    tiles: int
    batch: int
    heads: int
    first_row: int
    splits: int  # programs that share one outer tile, each with a part of the inner loop
    end: int = 1


class Variant(NamedTuple):
    """Everything that is fixed when a kernel is compiled."""

    size: int  # E and Ev, padded to powers of two from 16
    value_size: int
    outer: int  # tile sides
    inner: int
    pool: bool
    # Logits are kept in base 2, which saves a product, unless a float mask could overflow that.
    unit: float  # what logits and tables are multiplied by: log2(e), or 1
    kinds: tuple[str, ...] = ()  # the names of the terms' modules
    sizes: tuple[int, ...] = ()  # of each term, as its `pack` gives it
    sources: str = ""  # a digest of those modules, whose changes Triton's cache would not notice
    stages: int = 1  # of the inner loop's pipeline, which then prefetches the terms' loads too
    warps: int = 4
    precision: str = "tf32x3"  # of the features' products, if they are float32
    exact: bool = False  # the shares are not rounded before they meet the values
    causal: bool = False
    whole: bool = False  # every tile is full
    ordered: bool = False  # the plan has orders, so a tile's tokens may be any
    visits: bool = False  # it has visits


class Place(NamedTuple):
    """Where one program works; made inside a kernel."""

    batch: Any
    head: Any
    slot: Any  # index of its batch and split among partial results
    tile: Any
    group: Any  # what it pools into: its batch or segment
    start: Any  # of its outer tile
    stop: Any
    key_origin: Any  # the key in column 0 of a panel
    inner_start: Any  # of its own split
    inner_stop: Any
    inner_end: Any  # of all splits
    first_visit: Any
    first_row: Any


class Tokens(NamedTuple):
    """One side of a tile; made inside a kernel."""

    start: Any  # the first token; 0 if they are ordered
    steps: Any  # from there to each token
    index: Any
    valid: Any
    place: Any  # of the first, in the plan


class Tile(NamedTuple):
    """The pairs that a term works on; made inside a kernel."""

    place: Place
    rows: Tokens
    keys: Tokens
    outer: Tokens  # the rows or the keys, whichever the program owns
