"""One tile of logits, with every term, and its dropout mask. All three kernels make theirs here."""

import triton
import triton.language as tl

from sizegen.kernels import structs
from sizegen.kernels.structs import INFINITY, LOG2_E, Inputs, Place, Term, Tokens, Variant, Work
from sizegen.kernels.tiles import (
    address,
    load_features,
    load_pairs,
    load_quad,
    load_vector,
    look_up,
    look_up_short,
    of_keys,
    of_rows,
)


@triton.constexpr_function
def unroll(count: int) -> int:
    """Short loops over steps are unrolled; long ones would only cost registers."""
    return count if count <= 4 else 1


@triton.constexpr_function
def _has_float_mask(variant: Variant) -> bool:
    return variant.unit == 1


@triton.jit
def exponential(difference: tl.tensor, V: tl.constexpr) -> tl.tensor:
    return tl.exp2(difference * LOG2_E if _has_float_mask(V) else difference)


@triton.jit
def displacements(
    term: Term, place: Place, rows: Tokens, keys: Tokens, axis: tl.tensor, TRANSPOSED: tl.constexpr
) -> tl.tuple:
    """Query minus key, along four axes from `axis`. Points are padded with zeros to whole fours."""
    of_query = load_quad(term.rows, place.batch, 0, rows, axis)
    of_key = load_quad(term.keys, place.batch, 0, keys, axis)
    result = ()
    for index in tl.static_range(4):
        along = of_rows(of_query[index], TRANSPOSED) - of_keys(of_key[index], TRANSPOSED)
        result = result + (along,)  # type: ignore[assignment]
    return result


@triton.jit
def _sum_of_squares(along: tl.tuple, COUNT: tl.constexpr) -> tl.tensor:
    total = along[0] * along[0]
    for index in tl.static_range(1, COUNT):
        total += along[index] * along[index]
    return total


@triton.jit
def _distances(
    term: Term, place: Place, rows: Tokens, keys: Tokens, AXES: tl.constexpr, TRANSPOSED: tl.constexpr
) -> tl.tensor:
    squared = _sum_of_squares(displacements(term, place, rows, keys, 0, TRANSPOSED), min(AXES, 4))
    if AXES > 4:
        for axis in range(4, AXES, 4):
            squared += _sum_of_squares(displacements(term, place, rows, keys, axis, TRANSPOSED), 4)
    return tl.sqrt(squared)


@triton.jit
def table_of(term: Term, place: Place) -> tl.tensor:
    return address(term.table, 0, place.head, 0, 0)


@triton.jit
def knot_position(term: Term, distances: tl.tensor) -> tl.tensor:
    """Where distances fall among a RADIAL table's knots. NaN falls on the last, so it can serve as an index."""
    position = distances * term.number
    return tl.where(position < term.length - 1, position, term.length - 1.0)


@triton.jit
def knot_slope(term: Term, place: Place, knot: tl.tensor) -> tl.tensor:
    """A RADIAL table is followed by the rise from each knot to the next, which is 0 for the last."""
    return look_up(table_of(term, place) + term.length, knot)


@triton.jit
def offset_corner(term: Term, place: Place, rows: Tokens, keys: Tokens) -> tl.tensor:
    """The table column, not yet clamped, of a tile's first query and first key."""
    return keys.start - rows.start - place.first_row + term.number


@triton.jit
def offset_columns(corner: tl.tensor, rows: Tokens, keys: Tokens, TRANSPOSED: tl.constexpr) -> tl.tensor:
    down, across = tl.arange(0, rows.index.shape[0]), tl.arange(0, keys.index.shape[0])
    return of_keys(corner + across, TRANSPOSED) - of_rows(down, TRANSPOSED)


@triton.jit
def offset_is_clamped(term: Term, corner: tl.tensor, rows: Tokens, keys: Tokens) -> tl.tuple:
    """Whether a whole tile reads the table's first column, and whether its last. Nearly all tiles do one."""
    before = corner + keys.index.shape[0] - 1 <= 0
    return before, corner - rows.index.shape[0] + 1 >= tl.maximum(term.length - 1, 1)


@triton.jit
def _add_term(
    logits: tl.tensor,
    term: Term,
    place: Place,
    rows: Tokens,
    keys: Tokens,
    KIND: tl.constexpr,
    SIZE: tl.constexpr,
    V: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tuple:
    """Also returns what the term's gradient needs again: distances or table columns."""
    reused = 0
    if KIND == structs.PAIR_VALUES:
        logits += load_pairs(term.rows, place.batch, place, rows, keys, TRANSPOSED).to(tl.float32)
    elif KIND == structs.PAIR_FLAGS:
        logits = tl.where(
            load_pairs(term.rows, place.batch, place, rows, keys, TRANSPOSED) != 0, logits, -INFINITY
        )
    elif KIND == structs.KEY_VALUES:
        logits += of_keys(load_vector(term.keys, place.batch, place.head, keys).to(tl.float32), TRANSPOSED)
    elif KIND == structs.KEY_FLAGS:
        visible = load_vector(term.keys, place.batch, place.head, keys, 0, 0) != 0
        logits = tl.where(of_keys(visible, TRANSPOSED), logits, -INFINITY)
    elif KIND == structs.DISTANCE:
        reused = _distances(term, place, rows, keys, SIZE, TRANSPOSED)
        logits += tl.load(table_of(term, place)) * reused
    elif KIND == structs.RADIAL:
        reused = _distances(term, place, rows, keys, SIZE, TRANSPOSED)
        position = knot_position(term, reused)
        knot = position.to(tl.int32)
        past_knot = position - knot.to(tl.float32)
        # A slope of -inf must not be multiplied by 0. On a knot the rise is 0, or NaN if the distance is.
        on_knot = tl.minimum(reused, 0.0, propagate_nan=tl.PropagateNan.ALL)
        rise = tl.where(past_knot > 0, past_knot * knot_slope(term, place, knot), on_knot)
        logits += look_up(table_of(term, place), knot) + rise
    elif KIND == structs.OFFSET:
        corner = offset_corner(term, place, rows, keys)
        before, after = offset_is_clamped(term, corner, rows, keys)
        if before | after:
            logits += tl.where(
                before, tl.load(table_of(term, place)), tl.load(table_of(term, place) + term.length - 1)
            )
        else:
            columns = tl.maximum(offset_columns(corner, rows, keys, TRANSPOSED), 0)
            logits += look_up(table_of(term, place), tl.minimum(columns, term.length - 1))
    elif KIND == structs.LOW_RANK:
        left = load_features(term.rows, place.batch, place.head, rows, SIZE)
        right = load_features(term.keys, place.batch, place.head, keys, SIZE)
        if TRANSPOSED:
            logits += V.unit * tl.dot(right, tl.trans(left), input_precision=V.precision)
        else:
            logits += V.unit * tl.dot(left, tl.trans(right), input_precision=V.precision)
    elif KIND == structs.HOPS:
        reused = load_pairs(term.rows, 0, place, rows, keys, TRANSPOSED).to(tl.int32)
        if SIZE <= 32:
            logits += look_up_short(table_of(term, place), term.length, reused)
        else:
            logits += look_up(table_of(term, place), reused)
    else:
        for step in tl.range(0, SIZE, loop_unroll_factor=unroll(SIZE)):
            logits += tl.load(table_of(term, place) + step) * load_pairs(
                term.rows, step, place, rows, keys, TRANSPOSED
            )
    return logits, reused


@triton.jit
def tile_logits(
    outer: tl.tensor,
    inner: tl.tensor,
    inputs: Inputs,
    place: Place,
    rows: Tokens,
    keys: Tokens,
    V: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tuple:
    """The logits between two tiles of features, -inf for hidden pairs; and what each term's gradient reuses."""
    logits = tl.dot(outer, tl.trans(inner), input_precision=V.precision) * (inputs.scale * V.unit)
    reused = ()
    for index in tl.static_range(len(V.kinds)):
        logits, of_term = _add_term(
            logits, inputs.terms[index], place, rows, keys, V.kinds[index], V.sizes[index], V, TRANSPOSED
        )
        reused = reused + (of_term,)  # type: ignore[assignment]

    if inputs.log_mass is not None:
        log_mass = of_keys(load_vector(inputs.log_mass, place.batch, 0, keys), TRANSPOSED)
        logits += log_mass * V.unit
        if _has_float_mask(V):  # which may hold NaN for padding
            logits = tl.where(log_mass > -INFINITY, logits, -INFINITY)
            if inputs.row_weight is not None:
                real = load_vector(inputs.row_weight, place.batch, 0, rows) > 0
                logits = tl.where(of_rows(real, TRANSPOSED), logits, -INFINITY)

    # Rows past the end need no hiding: they are never stored, and the backward pass gives them weight 0.
    if V.causal or not V.whole_keys:
        last_key = keys.start + keys.index.shape[0] - 1
        if (last_key >= place.key_stop) | (V.causal & (last_key > rows.start + place.first_row)):
            visible = of_keys(keys.valid, TRANSPOSED)
            if V.causal:
                visible = visible & (
                    of_keys(keys.index, TRANSPOSED) <= of_rows(rows.index + place.first_row, TRANSPOSED)
                )
            logits = tl.where(visible, logits, -INFINITY)
    return logits, reused


@triton.jit
def dropout_salts(inputs: Inputs, work: Work, place: Place) -> tl.tuple:
    """Two random words for this batch and head."""
    if inputs.seed is None:
        return 0, 0
    else:
        for_rows, for_keys, _, _ = tl.randint4x(tl.load(inputs.seed), place.batch * work.heads + place.head)
        return for_rows, for_keys


@triton.jit
def _scramble(word: tl.tensor) -> tl.tensor:
    """The 32-bit finaliser of MurmurHash3. Philox for every pair would cost more than the attention."""
    word = (word ^ (word >> 16)) * 0x85EBCA6B
    word = (word ^ (word >> 13)) * 0xC2B2AE35
    return word ^ (word >> 16)


@triton.jit
def dropout_factors(
    inputs: Inputs, salts: tl.tuple, place: Place, rows: Tokens, keys: Tokens, TRANSPOSED: tl.constexpr
) -> tl.tensor:
    """0 for a dropped pair, 1 / (1 - p) for a kept one."""
    of_query = _scramble((rows.index + place.first_row).to(tl.uint32) + salts[0].to(tl.uint32))
    of_key = _scramble(keys.index.to(tl.uint32) * 0x9E3779B1 + salts[1].to(tl.uint32))
    bits = _scramble(of_rows(of_query, TRANSPOSED) ^ of_keys(of_key, TRANSPOSED))
    return tl.where((bits >> 1).to(tl.int32) >= inputs.dropout_threshold, inputs.dropout_gain, 0.0)
