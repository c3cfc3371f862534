"""Finding a program's tile, and moving tiles and per-token vectors. All offsets are 64-bit."""

import triton
import triton.language as tl

from sizegen.kernels.structs import RUN, Place, Tile, Tokens, View, Work, decoded, strides_of


@triton.jit
def locate(work: Work, V: tl.constexpr, OF_KEYS: tl.constexpr) -> Place:
    """Heads vary fastest, so that programs which run together share a panel in the L2 cache."""
    program, heads, tiles, batches = (
        tl.program_id(0),
        decoded(work.heads),
        decoded(work.tiles),
        decoded(work.batch),
    )
    tile = program // heads % tiles
    slot = program // heads // tiles
    batch = slot % batches
    if V.causal and not OF_KEYS:
        tile = tiles - 1 - tile  # the longest loops go first

    planned = work.plan + 7 * tile.to(tl.int64)
    if work.lists is not None:
        planned += batch.to(tl.int64) * decoded(work.lists.tiles_by_batch)
        planned += (program % heads).to(tl.int64) * decoded(work.lists.tiles_by_head)
    start, stop, first, last = (
        tl.load(planned),
        tl.load(planned + 1),
        tl.load(planned + 2),
        tl.load(planned + 3),
    )
    origin = tl.load(planned + 4)
    if V.whole:
        start, first, origin = (
            tl.multiple_of(start, 16),
            tl.multiple_of(first, 16),
            tl.multiple_of(origin, 16),
        )
    share = tl.cdiv(tl.maximum(last - first, 0), V.inner * decoded(work.splits)) * V.inner
    inner_start = first + slot // batches * share
    return Place(
        batch,
        program % heads,
        slot,
        tile,
        batch + tl.load(planned + 5),  # one of them is 0
        start,
        stop,
        origin,
        inner_start,
        tl.minimum(last, inner_start + share),
        last,
        tl.load(planned + 6),
        decoded(work.first_row),
    )


@triton.jit
def _consecutive(start: tl.tensor, valid: tl.tensor, place: tl.tensor) -> Tokens:
    steps = tl.arange(0, valid.shape[0])
    return Tokens(start, steps, start + steps, valid, place)


@triton.jit
def _ordered(order: tl.tensor, start: tl.tensor, valid: tl.tensor, place: tl.tensor) -> Tokens:
    index = tl.load(order + start + tl.arange(0, valid.shape[0]), mask=valid, other=0)
    return Tokens(0 * place, index, index, valid, place)


@triton.jit
def _before(start: tl.tensor, stop: tl.tensor, COUNT: tl.constexpr, WHOLE: tl.constexpr) -> tl.tensor:
    return tl.full([COUNT], True, tl.int1) if WHOLE else tl.arange(0, COUNT) < stop - start


@triton.jit
def outer_tokens(work: Work, place: Place, V: tl.constexpr) -> Tokens:
    valid = _before(place.start, place.stop, V.outer, V.whole)
    if V.ordered:
        order = work.lists.outer_order + place.batch.to(tl.int64) * decoded(work.lists.outer_by_batch)
        return _ordered(order, place.start, valid, place.start)
    else:
        return _consecutive(place.start, valid, place.start)


@triton.jit
def inner_tokens(work: Work, place: Place, first: tl.tensor, V: tl.constexpr) -> Tokens:
    """From the place `first` of the plan on."""
    valid, start = _before(first, place.inner_end, V.inner, V.whole), first
    if V.visits:
        bits = decoded(work.lists.width_bits)
        start = tl.load(work.lists.visits + place.first_visit + (first >> bits)) + (first & ((1 << bits) - 1))
    if V.ordered:
        order = work.lists.inner_order + place.batch.to(tl.int64) * decoded(work.lists.inner_by_batch)
        return _ordered(order, start, valid, first)
    else:
        return _consecutive(start, valid, first)


@triton.jit
def zero_vector(COUNT: tl.constexpr) -> tl.tensor:
    return tl.zeros([COUNT], tl.float32)


@triton.jit
def zero_features(COUNT: tl.constexpr, SIZE: tl.constexpr) -> tl.tensor:
    return tl.zeros([COUNT, SIZE], tl.float32)


@triton.jit
def of_rows(vector: tl.tensor, TRANSPOSED: tl.constexpr) -> tl.tensor:
    """A per-query vector, shaped to broadcast over a tile."""
    return vector[None, :] if TRANSPOSED else vector[:, None]


@triton.jit
def of_keys(vector: tl.tensor, TRANSPOSED: tl.constexpr) -> tl.tensor:
    return vector[:, None] if TRANSPOSED else vector[None, :]


@triton.jit
def address(view: View, batch: tl.tensor, head: tl.tensor, token: tl.tensor, column: tl.tensor) -> tl.tensor:
    by_batch, by_head, by_token, by_column = strides_of(view)
    base = view.data + (tl.cast(batch, tl.int64) * by_batch + tl.cast(head, tl.int64) * by_head)
    return base + tl.cast(token, tl.int64) * by_token + tl.cast(column, tl.int64) * by_column


@triton.jit
def _token_steps(view: View, side: Tokens) -> tl.tensor:
    """Added to a scalar address, these constant offsets spare a loop its 64-bit products for each element."""
    return side.steps.to(tl.int64) * strides_of(view)[2]


@triton.jit
def load_vector(
    view: View, batch: tl.tensor, head: tl.tensor, side: Tokens, column: tl.tensor = 0, other: tl.tensor = 0.0
) -> tl.tensor:
    addresses = address(view, batch, head, side.start, column) + _token_steps(view, side)
    return tl.load(addresses, mask=side.valid, other=other)


@triton.jit
def load_quad(view: View, batch: tl.tensor, head: tl.tensor, side: Tokens, column: tl.tensor) -> tl.tuple:
    """Four neighbouring float32 columns, 16 aligned bytes a token. Each warp would fetch a lone one anew."""
    offsets = _token_steps(view, side)[:, None] + tl.arange(0, 4)[None, :]
    addresses = tl.multiple_of(address(view, batch, head, side.start, column) + offsets, [16, 16])
    quad = tl.load(addresses, mask=side.valid[:, None], other=0.0)
    even, odd = tl.split(quad.reshape(side.index.shape[0], 2, 2))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def store_vector(
    view: View, batch: tl.tensor, head: tl.tensor, side: Tokens, vector: tl.tensor, column: tl.tensor = 0
) -> None:
    tl.store(
        address(view, batch, head, side.start, column) + _token_steps(view, side), vector, mask=side.valid
    )


@triton.jit
def add_vector(view: View, place: Place, side: Tokens, column: tl.tensor, vector: tl.tensor) -> None:
    """To this program's partial results. No other adds there; the atomic merely spares it the wait for a load."""
    addresses = address(view, place.slot, place.head, side.start, column) + _token_steps(view, side)
    tl.atomic_add(addresses, vector, mask=side.valid, sem="relaxed")


@triton.jit
def features(view: View, batch: tl.tensor, head: tl.tensor, side: Tokens, SIZE: tl.constexpr) -> tl.tensor:
    """The addresses of a tile of features, whose columns are contiguous."""
    offsets = _token_steps(view, side)[:, None] + tl.arange(0, SIZE)[None, :]
    return address(view, batch, head, side.start, 0) + offsets


@triton.jit
def load_features(
    view: View, batch: tl.tensor, head: tl.tensor, side: Tokens, SIZE: tl.constexpr
) -> tl.tensor:
    return tl.load(features(view, batch, head, side, SIZE), mask=side.valid[:, None], other=0.0)


@triton.jit
def add_features(view: View, place: Place, side: Tokens, tile: tl.tensor) -> None:
    """To this program's partial results."""
    addresses, mask = features(view, place.slot, place.head, side, tile.shape[1]), side.valid[:, None]
    tl.store(addresses, tl.load(addresses, mask=mask, other=0.0) + tile, mask=mask)


@triton.jit
def load_row(view: View, batch: tl.tensor, head: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """The features of a tensor that has one token."""
    return tl.load(address(view, batch, head, 0, tl.arange(0, SIZE)))


@triton.jit
def pairs(view: View, batch: tl.tensor, tile: Tile, TRANSPOSED: tl.constexpr) -> tl.tuple:
    """The addresses and mask of a tile of a per-pair operand."""
    key_steps = tile.keys.steps.to(tl.int64) * strides_of(view)[3]
    corner = address(view, batch, tile.place.head, tile.rows.start, tile.keys.start - tile.place.key_origin)
    offsets = of_rows(_token_steps(view, tile.rows), TRANSPOSED) + of_keys(key_steps, TRANSPOSED)
    return corner + offsets, of_rows(tile.rows.valid, TRANSPOSED) & of_keys(tile.keys.valid, TRANSPOSED)


@triton.jit
def load_pairs(view: View, batch: tl.tensor, tile: Tile, TRANSPOSED: tl.constexpr) -> tl.tensor:
    addresses, mask = pairs(view, batch, tile, TRANSPOSED)
    return tl.load(addresses, mask=mask, other=0)


@triton.jit
def load_pairs_in_runs(view: View, tile: Tile, TRANSPOSED: tl.constexpr) -> tl.tensor:
    """Of a `view_in_runs`. It reads on to the end of the last key's run, so the loads are vectors at any length."""
    first = tl.multiple_of(tile.keys.start - tile.place.key_origin, RUN)
    count = (tile.place.stop if TRANSPOSED else tile.place.inner_end) - tile.keys.start
    offsets = _token_steps(view, tile.rows)[:, None] + tile.keys.steps[None, :]
    in_a_run = tile.keys.steps < (count + (RUN - 1)) // RUN * RUN
    mask = tile.rows.valid[:, None] & in_a_run[None, :]
    entries = tl.load(address(view, 0, 0, tile.rows.start, first) + offsets, mask=mask, other=0)
    return tl.trans(entries) if TRANSPOSED else entries
