"""The forward pass: an online softmax, whose states over several splits of the keys are merged afterwards."""

import triton
import triton.language as tl

from sizegen.kernels.logits import dropout_factors, dropout_salts, exponential, tile_logits
from sizegen.kernels.structs import INFINITY, Inputs, Place, Softmax, Tile, Tokens, View, Work, decoded
from sizegen.kernels.terms import prepare_terms
from sizegen.kernels.tiles import (
    address,
    features,
    inner_tokens,
    load_features,
    load_vector,
    locate,
    outer_tokens,
    store_vector,
    zero_features,
    zero_vector,
)


@triton.jit
def _raise_largest(largest: tl.tensor, candidate: tl.tensor, V: tl.constexpr) -> tl.tuple:
    """The new largest logit, a finite number to subtract in its place, and the factor for the old sums."""
    new = tl.maximum(largest, candidate)
    finite = tl.where(new == -INFINITY, 0.0, new)
    return new, finite, exponential(largest - finite, V)


@triton.jit
def _truncated(shares: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """The leading bits, which that type holds exactly. Converting to it and back would be several times slower."""
    dropped: tl.constexpr = 16 if tl.bfloat16 == HALF else 13
    return (shares.to(tl.int32, bitcast=True) & -(1 << dropped)).to(tl.float32, bitcast=True)


@triton.jit
def _normalise(
    row_weight: View, place: Place, rows: Tokens, output: tl.tensor, largest: tl.tensor, total: tl.tensor
) -> tl.tuple:
    """The three parts of a softmax state, and the rows' weights."""
    weight = tl.where(rows.valid, 1.0, 0.0)
    if row_weight is not None:
        weight = load_vector(row_weight, place.batch, 0, rows)
    blank = (total == 0) | (weight == 0)
    reciprocal = tl.where(blank, 0.0, tl.div_rn(1.0, tl.where(blank, 1.0, total)))
    output = tl.where(blank[:, None], 0.0, output * reciprocal[:, None])
    return output, tl.where(blank, INFINITY, largest), reciprocal, weight


@triton.jit
def _store(state: Softmax, pooled: View, place: Place, rows: Tokens, normalised: tl.tuple) -> None:
    """`pooled` has one token for each tile: its weighted sum."""
    output, largest, reciprocal, weight = normalised
    if state is not None:
        addresses = features(state.output, place.slot, place.head, rows, output.shape[1])
        tl.store(addresses, output, mask=rows.valid[:, None])
        store_vector(state.statistics, place.slot, place.head, rows, largest, 0)
        store_vector(state.statistics, place.slot, place.head, rows, reciprocal, 1)
    if pooled is not None:
        sums = address(pooled, place.batch, place.head, place.tile, tl.arange(0, output.shape[1]))
        tl.store(sums, tl.sum(output * weight[:, None], 0))


@triton.jit
def attend(inputs: Inputs, work: Work, state: Softmax, pooled: View, parts: Softmax, V: tl.constexpr) -> None:
    """Writes `state` and `pooled`; or, when the keys are split, `parts` for `merge_splits`."""
    place = locate(work, V, False)
    rows = outer_tokens(work, place, V)
    # Leaving early matters for speed: beside a path that skips the loop, ptxas may serialise the matrix instructions.
    if place.inner_start >= place.inner_stop:
        if decoded(work.splits) == 1:
            zeros = zero_vector(V.outer)
            _store(
                state,
                pooled,
                place,
                rows,
                (zero_features(V.outer, V.value_size), zeros + INFINITY, zeros, zeros),
            )
        return
    key_head = place.head // decoded(inputs.heads_per_key)
    salts, prepared = dropout_salts(inputs, work, place), prepare_terms(inputs.terms, place, V)
    query = load_features(inputs.query, place.batch, place.head, rows, V.size)

    largest = zero_vector(V.outer) - INFINITY
    total = zero_vector(V.outer)
    output = zero_features(V.outer, V.value_size)
    for start in tl.range(place.inner_start, place.inner_stop, V.inner, num_stages=V.stages):
        keys = inner_tokens(work, place, start, V)
        tile = Tile(place, rows, keys, rows)
        key = load_features(inputs.key, place.batch, key_head, keys, V.size)
        logits = tile_logits(query, key, inputs, prepared, tile, V, False)[0]
        largest, finite, shrink = _raise_largest(largest, tl.max(logits, 1), V)
        shares = exponential(logits - finite[:, None], V)
        total = total * shrink + tl.sum(shares, 1)
        if inputs.seed is not None:
            shares *= dropout_factors(inputs, salts, tile, False)
        value = load_features(inputs.value, place.batch, key_head, keys, V.value_size)
        output *= shrink[:, None]
        if V.exact:
            rounded = _truncated(shares, value.dtype)
            output = tl.dot(rounded.to(value.dtype), value, output)
            shares -= rounded
        output = tl.dot(shares.to(value.dtype), value, output, input_precision=V.precision)

    normalised = _normalise(inputs.row_weight, place, rows, output, largest, total)
    if decoded(work.splits) == 1:
        _store(state, pooled, place, rows, normalised)
    else:
        _store(parts, None, place, rows, normalised)


@triton.jit
def merge_splits(
    row_weight: View, work: Work, state: Softmax, pooled: View, parts: Softmax, V: tl.constexpr
) -> None:
    """Runs one program for each tile of rows, however many splits `work` names. An empty split left zeros."""
    place = locate(work, V, False)
    rows = outer_tokens(work, place, V)
    largest = zero_vector(V.outer) - INFINITY
    total = zero_vector(V.outer)
    output = zero_features(V.outer, V.value_size)
    for split in range(decoded(work.splits)):
        slot = split * decoded(work.batch) + place.batch
        reciprocal = load_vector(parts.statistics, slot, place.head, rows, 1)
        blank = reciprocal == 0
        own_largest = tl.where(blank, -INFINITY, load_vector(parts.statistics, slot, place.head, rows, 0))
        largest, finite, shrink = _raise_largest(largest, own_largest, V)
        share = tl.div_rn(exponential(own_largest - finite, V), tl.where(blank, 1.0, reciprocal))
        total = total * shrink + share
        part = load_features(parts.output, slot, place.head, rows, V.value_size)
        output = output * shrink[:, None] + share[:, None] * part
    _store(state, pooled, place, rows, _normalise(row_weight, place, rows, output, largest, total))
