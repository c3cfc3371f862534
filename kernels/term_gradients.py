"""Gradients of the terms, from one tile of logit gradients.

Each is first reduced along the tile's inner side, in float32. The sums then stay in registers (`sums`), or go to
buffers with one entry for each outer token, which the caller adds up. A kernel is given `into.rows` only if it
owns queries, and `into.keys` only if it owns keys; either kind can take `into.table`.
"""

import triton
import triton.language as tl

from sizegen.kernels import structs
from sizegen.kernels.logits import (
    displacements,
    knot_position,
    knot_slope,
    offset_columns,
    offset_corner,
    offset_is_clamped,
    table_of,
    unroll,
)
from sizegen.kernels.structs import INFINITY, Place, Term, Tokens, View
from sizegen.kernels.tiles import (
    add_features,
    add_vector,
    address,
    load_features,
    load_pairs,
    pairs,
    zero_features,
    zero_vector,
)


@triton.jit
def _zero_sums(KIND: tl.constexpr, SIZE: tl.constexpr, V: tl.constexpr) -> tl.tuple:
    if KIND == structs.LOW_RANK:
        return zero_features(V.outer, SIZE), zero_vector(V.outer)
    else:
        return zero_vector(V.outer), zero_vector(V.outer)


@triton.jit
def zero_sums(V: tl.constexpr) -> tl.tuple:
    """Two running sums for each term; the compiler drops those that stay unused."""
    sums = ()
    for index in tl.static_range(len(V.kinds)):
        sums = sums + (_zero_sums(V.kinds[index], V.sizes[index], V),)  # type: ignore[assignment]
    return sums


@triton.jit
def _column_sum(gradient: tl.tensor, position: tl.tensor, column: tl.tensor) -> tl.tensor:
    """What a table column gets from each outer token. Positions between columns share linearly."""
    if position.dtype.is_floating():
        return tl.sum(gradient * tl.maximum(1 - tl.abs(position - column), 0.0), 1)
    else:
        return tl.sum(tl.where(position == column, gradient, 0.0), 1)


@triton.jit
def _add_to_columns(
    table: View, last: tl.tensor, place: Place, outer: Tokens, gradient: tl.tensor, position: tl.tensor
) -> None:
    """A histogram over only the table columns that this tile reads.

    The last column stands apart: it holds the unreachable or cut-off pairs, often far from the other columns.
    """
    highest = tl.max(tl.where(position < last, position, -1))
    if position.dtype.is_floating():
        highest = tl.ceil(highest)
    lowest, highest = tl.min(position).to(tl.int32), tl.minimum(highest.to(tl.int32), last - 1)
    if lowest <= highest:  # Triton prefetches in the outer loop only if no loop stands directly inside it
        for column in range(lowest, highest + 1):
            add_vector(table, place.slot, place.head, outer, column, _column_sum(gradient, position, column))
    add_vector(table, place.slot, place.head, outer, last, _column_sum(gradient, position, last))


@triton.jit
def _add_to_diagonals(
    table: View,
    last: tl.tensor,
    place: Place,
    corner: tl.tensor,
    gradient: tl.tensor,
    TRANSPOSED: tl.constexpr,
) -> None:
    """Rotating row r left by r puts each diagonal into one column, in as many pieces as it wraps.

    The next tile adds to the same entries, but only after the barrier in its own sum, so the order is fixed.
    """
    OUTER: tl.constexpr = gradient.shape[0]
    INNER: tl.constexpr = gradient.shape[1]
    across = tl.arange(0, INNER)
    source = across[None, :] + tl.arange(0, OUTER)[:, None]
    rotated = tl.gather(gradient, source % INNER, 1)
    for wraps in tl.static_range((OUTER + INNER - 2) // INNER + 1):
        sums = tl.sum(tl.where(source // INNER == wraps, rotated, 0.0), 0)
        diagonal = across - wraps * INNER
        columns = corner - diagonal if TRANSPOSED else corner + diagonal
        addresses = address(table, place.slot, place.head, place.tile, columns)
        tl.atomic_add(addresses, sums, mask=(columns > 0) & (columns < last), sem="relaxed")


@triton.jit
def _add_to_offsets(
    sums: tl.tuple,
    table: View,
    term: Term,
    place: Place,
    rows: Tokens,
    keys: Tokens,
    gradient: tl.tensor,
    TRANSPOSED: tl.constexpr,
) -> tl.tuple:
    of_first, of_last = sums
    corner = offset_corner(term, place, rows, keys)
    before, after = offset_is_clamped(term, corner, rows, keys)
    if before | after:
        whole = tl.sum(gradient, 1)
        of_first += tl.where(before, whole, 0.0)
        of_last += tl.where(before, 0.0, whole)
    else:
        columns = offset_columns(corner, rows, keys, TRANSPOSED)
        of_first += tl.sum(tl.where(columns <= 0, gradient, 0.0), 1)
        of_last += tl.sum(tl.where(columns >= tl.maximum(term.length - 1, 1), gradient, 0.0), 1)
        _add_to_diagonals(table, term.length - 1, place, corner, gradient, TRANSPOSED)
    return of_first, of_last


@triton.jit
def _add_term(
    sums: tl.tuple,
    into: Term,
    term: Term,
    place: Place,
    rows: Tokens,
    keys: Tokens,
    gradient: tl.tensor,
    reused: tl.tensor,
    KIND: tl.constexpr,
    SIZE: tl.constexpr,
    V: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tuple:
    first, second = sums
    outer = keys if TRANSPOSED else rows
    if into.table is not None:
        if KIND == structs.DISTANCE:
            first += tl.sum(gradient * reused, 1)
        elif KIND == structs.RADIAL:
            _add_to_columns(into.table, term.length - 1, place, outer, gradient, knot_position(term, reused))
        elif KIND == structs.HOPS:
            _add_to_columns(into.table, term.length - 1, place, outer, gradient, reused)
        elif KIND == structs.OFFSET:
            first, second = _add_to_offsets(sums, into.table, term, place, rows, keys, gradient, TRANSPOSED)
        else:
            for step in tl.range(0, SIZE, loop_unroll_factor=unroll(SIZE)):
                walks = load_pairs(term.rows, step, place, rows, keys, TRANSPOSED)
                add_vector(into.table, place.slot, place.head, outer, step, tl.sum(gradient * walks, 1))

    if into.rows is not None or into.keys is not None:
        if KIND == structs.PAIR_VALUES:
            addresses, mask = pairs(into.rows, place.batch, place, rows, keys, False)
            tl.store(addresses, gradient, mask=mask)
        elif KIND == structs.KEY_VALUES:
            first += tl.sum(gradient, 1)
        elif KIND == structs.LOW_RANK:
            inner = rows if TRANSPOSED else keys
            factors = load_features(
                term.rows if TRANSPOSED else term.keys, place.batch, place.head, inner, SIZE
            )
            first = tl.dot(gradient, factors, first, input_precision=V.precision)
        else:
            if KIND == structs.DISTANCE:
                by_distance = gradient * tl.load(table_of(term, place))
            else:
                # The gradient comes first: it is 0 where a slope is so steep that its product would overflow.
                slope = knot_slope(term, place, knot_position(term, reused).to(tl.int32))
                by_distance = gradient * tl.where(slope == -INFINITY, 0.0, slope) * term.number
            pull = tl.where(reused > 0, by_distance / tl.where(reused > 0, reused, 1.0), 0.0)
            for axis in range(0, SIZE, 4):
                along = displacements(term, place, rows, keys, axis, TRANSPOSED)
                for index in tl.static_range(min(SIZE, 4)):
                    if SIZE <= 4 or axis + index < SIZE:
                        total = tl.sum(pull * along[index], 1) * ((-1 if TRANSPOSED else 1) / V.unit)
                        add_vector(
                            into.keys if TRANSPOSED else into.rows,
                            place.slot,
                            place.head,
                            outer,
                            axis + index,
                            total,
                        )
    return first, second


@triton.jit
def add_tile(
    sums: tl.tuple,
    into: tl.tuple,
    terms: tl.tuple,
    place: Place,
    rows: Tokens,
    keys: Tokens,
    gradient: tl.tensor,
    reused: tl.tuple,
    V: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tuple:
    new = ()
    for t in tl.static_range(len(V.kinds)):
        of_term = _add_term(
            sums[t],
            into[t],
            terms[t],
            place,
            rows,
            keys,
            gradient,
            reused[t],
            V.kinds[t],
            V.sizes[t],
            V,
            TRANSPOSED,
        )
        new = new + (of_term,)  # type: ignore[assignment]
    return new


@triton.jit
def _store_term(
    sums: tl.tuple,
    into: Term,
    term: Term,
    place: Place,
    outer: Tokens,
    KIND: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    if KIND == structs.LOW_RANK:
        if into.rows is not None:
            add_features(into.rows, place.slot, place.head, outer, sums[0], SIZE)
        if into.keys is not None:
            add_features(into.keys, place.slot, place.head, outer, sums[0], SIZE)
    elif KIND == structs.KEY_VALUES and into.keys is not None:
        add_vector(into.keys, place.slot, place.head, outer, 0, sums[0])
    elif KIND == structs.DISTANCE and into.table is not None:
        add_vector(into.table, place.slot, place.head, outer, 0, sums[0])
    elif KIND == structs.OFFSET and into.table is not None:
        first = address(into.table, place.slot, place.head, place.tile, 0)
        last = address(into.table, place.slot, place.head, place.tile, term.length - 1)
        tl.atomic_add(first, tl.sum(sums[0]), sem="relaxed")
        tl.atomic_add(last, tl.sum(sums[1]), sem="relaxed")


@triton.jit
def store_sums(
    sums: tl.tuple, into: tl.tuple, terms: tl.tuple, place: Place, outer: Tokens, V: tl.constexpr
) -> None:
    for t in tl.static_range(len(V.kinds)):
        _store_term(sums[t], into[t], terms[t], place, outer, V.kinds[t], V.sizes[t])
