"""One tile of logits, with every term, and its dropout mask. All three kernels make theirs here."""

import triton
import triton.language as tl

from sizegen.kernels.structs import INFINITY, LOG2_E, Inputs, Place, Tile, Variant, Work, decoded
from sizegen.kernels.terms import add_terms
from sizegen.kernels.tiles import load_vector, of_keys, of_rows


@triton.constexpr_function
def _has_float_mask(variant: Variant) -> bool:
    return variant.unit == 1


@triton.jit
def exponential(difference: tl.tensor, V: tl.constexpr) -> tl.tensor:
    return tl.exp2(difference * LOG2_E if _has_float_mask(V) else difference)


@triton.jit
def tile_logits(
    outer: tl.tensor,
    inner: tl.tensor,
    inputs: Inputs,
    prepared: tl.tuple,
    tile: Tile,
    V: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tuple:
    """The logits between two tiles of features, -inf for hidden pairs; and what each term's gradient reuses."""
    place, rows, keys = tile.place, tile.rows, tile.keys
    products = tl.dot(outer, tl.trans(inner), input_precision=V.precision)
    logits, reused = add_terms(products, inputs.scale * V.unit, inputs.terms, prepared, tile, V, TRANSPOSED)

    if inputs.log_mass is not None:
        log_mass = of_keys(load_vector(inputs.log_mass, place.batch, 0, keys), TRANSPOSED)
        logits = tl.fma(log_mass, V.unit, logits)
        if _has_float_mask(V):  # which may hold NaN for padding
            logits = tl.where(log_mass > -INFINITY, logits, -INFINITY)
            if inputs.row_weight is not None:
                real = load_vector(inputs.row_weight, place.batch, 0, rows) > 0
                logits = tl.where(of_rows(real, TRANSPOSED), logits, -INFINITY)

    # Rows past the end need no hiding: they are never stored, and the backward pass gives them weight 0.
    if V.causal or not V.whole:
        count: tl.constexpr = keys.index.shape[0]
        is_cut = keys.place + count > (place.stop if TRANSPOSED else place.inner_end)
        if V.causal:
            is_cut |= V.ordered | (keys.start + count - 1 > rows.start + place.first_row)
        if is_cut:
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
        for_rows, for_keys, _, _ = tl.randint4x(
            tl.load(inputs.seed), place.batch * decoded(work.heads) + place.head
        )
        return for_rows, for_keys


@triton.jit
def _scramble(word: tl.tensor) -> tl.tensor:
    """The 32-bit finaliser of MurmurHash3. Philox for every pair would cost more than the attention."""
    word = (word ^ (word >> 16)) * 0x85EBCA6B
    word = (word ^ (word >> 13)) * 0xC2B2AE35
    return word ^ (word >> 16)


@triton.jit
def dropout_factors(inputs: Inputs, salts: tl.tuple, tile: Tile, TRANSPOSED: tl.constexpr) -> tl.tensor:
    """0 for a dropped pair, 1 / (1 - p) for a kept one."""
    of_query = _scramble((tile.rows.index + tile.place.first_row).to(tl.uint32) + salts[0].to(tl.uint32))
    of_key = _scramble(tile.keys.index.to(tl.uint32) * 0x9E3779B1 + salts[1].to(tl.uint32))
    bits = _scramble(of_rows(of_query, TRANSPOSED) ^ of_keys(of_key, TRANSPOSED))
    return tl.where((bits >> 3).to(tl.int32) >= decoded(inputs.dropout_threshold), inputs.dropout_gain, 0.0)
