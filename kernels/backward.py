"""The backward pass: one kernel for what is summed over keys, and one for what is summed over queries.

With P the shares, M the dropout factors and O the outputs, a logit's gradient is P_ij (M_ij u_ij - dO_i . O_i),
where u_ij = dO_i . v_j. Pooling makes dO_i = a_i g. Then u is one number for each key, and the value gradient is
g times a column sum, so each kernel needs two matrix products in place of three or four.

Given `of_query`, the key kernel takes the whole pass, so that the logits are made once, not twice. Its programs
then add to the same rows, in no fixed order.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from sizegen.kernels.logits import dropout_factors, dropout_salts, exponential, tile_logits
from sizegen.kernels.structs import INFINITY, Inputs, Place, Softmax, Tile, Tokens, View, Work, decoded
from sizegen.kernels.terms import differentiate_terms, prepare_terms, score_gradient, store_sums, zero_sums
from sizegen.kernels.tiles import (
    add_features,
    features,
    inner_tokens,
    load_features,
    load_quad,
    load_row,
    load_vector,
    locate,
    outer_tokens,
    store_vector,
    zero_features,
    zero_vector,
)


class Saved(NamedTuple):
    upstream: View  # dO; or, when pooling, g, with one token for each batch or segment
    # Four columns: the largest logit; the reciprocal of the row's sum, times a_i when pooling; dO_i . O_i, or
    # g . O_i; and one that is unused.
    rows: View
    along_value: View | None  # g . v_j, when pooling
    end: int = 1


@triton.jit
def _along_pooled(tile: tl.tensor, saved: Saved, place: Place, V: tl.constexpr) -> tl.tensor:
    # In float64: every row shares the rounding error of a key's product, so it would not average out.
    return tl.sum(
        tile.to(tl.float64) * load_row(saved.upstream, place.group, place.head, V.value_size)[None, :], 1
    )


@triton.jit
def prepare_rows(state: Softmax, row_weight: View, saved: Saved, work: Work, V: tl.constexpr) -> None:
    """Fills `saved.rows`."""
    place = locate(work, V, False)
    rows = outer_tokens(work, place, V)
    tile = load_features(state.output, place.batch, place.head, rows, V.value_size).to(tl.float32)
    factor = load_vector(state.statistics, place.batch, place.head, rows, 1)
    if V.pool:
        along_output = _along_pooled(tile, saved, place, V)
        if row_weight is not None:
            factor *= load_vector(row_weight, place.batch, 0, rows)
    else:
        upstream = load_features(saved.upstream, place.batch, place.head, rows, V.value_size)
        along_output = tl.sum(tile * upstream.to(tl.float32), 1)
    store_vector(
        saved.rows,
        place.batch,
        place.head,
        rows,
        load_vector(state.statistics, place.batch, place.head, rows),
    )
    store_vector(saved.rows, place.batch, place.head, rows, factor, 1)
    store_vector(saved.rows, place.batch, place.head, rows, along_output, 2)


@triton.jit
def prepare_keys(value: View, heads_per_key: tl.tensor, saved: Saved, work: Work, V: tl.constexpr) -> None:
    """Fills `saved.along_value`."""
    place = locate(work, V, True)
    keys = outer_tokens(work, place, V)
    tile = load_features(value, place.batch, place.head // decoded(heads_per_key), keys, V.value_size).to(
        tl.float32
    )
    store_vector(saved.along_value, place.batch, place.head, keys, _along_pooled(tile, saved, place, V))


@triton.jit
def _saved_rows(saved: Saved, place: Place, rows: Tokens) -> tl.tuple:
    largest, factor, along_output, _ = load_quad(saved.rows, place.batch, place.head, rows, 0)
    return tl.where(rows.valid, largest, INFINITY), factor, along_output


@triton.jit
def _lift(saved: Saved, place: Place, features: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """A factor that keeps logit gradients in float16's range: pooling's g is of the order of 1 / n."""
    if V.pool and features.dtype == tl.float16:
        return 1 / tl.maximum(
            tl.max(tl.abs(load_row(saved.upstream, place.group, place.head, V.value_size))), 1e-30
        )
    else:
        return 1.0


@triton.jit
def query_gradients(
    inputs: Inputs, work: Work, saved: Saved, of_query: View, of_terms: tl.tuple, V: tl.constexpr
) -> None:
    place = locate(work, V, False)
    if place.inner_start >= place.inner_stop:
        return
    rows = outer_tokens(work, place, V)
    key_head = place.head // decoded(inputs.heads_per_key)
    salts, prepared = dropout_salts(inputs, work, place), prepare_terms(inputs.terms, place, V)
    query = load_features(inputs.query, place.batch, place.head, rows, V.size)
    largest, factor, along_output = _saved_rows(saved, place, rows)
    baseline = factor * along_output
    lift = _lift(saved, place, query, V)
    if not V.pool:
        upstream = load_features(saved.upstream, place.batch, place.head, rows, V.value_size)

    query_sum = zero_features(V.outer, V.size)
    sums = zero_sums(V)
    for start in tl.range(place.inner_start, place.inner_stop, V.inner, num_stages=V.stages):
        keys = inner_tokens(work, place, start, V)
        key = load_features(inputs.key, place.batch, key_head, keys, V.size)
        tile = Tile(place, rows, keys, rows)
        logits, reused = tile_logits(query, key, inputs, prepared, tile, V, False)
        if V.pool:
            along_value = load_vector(saved.along_value, place.batch, place.head, keys)[None, :]
        else:
            value = load_features(inputs.value, place.batch, key_head, keys, V.value_size)
            along_value = tl.dot(upstream, tl.trans(value), input_precision=V.precision)
        if inputs.seed is not None:
            along_value *= dropout_factors(inputs, salts, tile, False)
        gradient = exponential(logits - largest[:, None], V) * (
            along_value * factor[:, None] - baseline[:, None]
        )
        if of_query is not None:
            of_score = score_gradient(gradient, inputs.terms, tile, reused, V, False)
            query_sum = tl.dot((of_score * lift).to(key.dtype), key, query_sum, input_precision=V.precision)
        sums = differentiate_terms(sums, of_terms, inputs.terms, prepared, tile, gradient, reused, V, False)

    if of_query is not None:
        add_features(of_query, place, rows, query_sum * (inputs.scale / lift))
    store_sums(sums, of_terms, inputs.terms, prepared, place, rows, V, False)


@triton.jit
def key_gradients(
    inputs: Inputs,
    work: Work,
    saved: Saved,
    of_key: View,
    of_value: View,
    of_query: tl.tensor_descriptor,  # or, unless BULK, a View
    of_terms: tl.tuple,
    V: tl.constexpr,
    BULK: tl.constexpr,
) -> None:
    place = locate(work, V, True)
    if place.inner_start >= place.inner_stop:
        return
    keys = outer_tokens(work, place, V)
    key_head = place.head // decoded(inputs.heads_per_key)
    salts, prepared = dropout_salts(inputs, work, place), prepare_terms(inputs.terms, place, V)
    key = load_features(inputs.key, place.batch, key_head, keys, V.size)
    lift = _lift(saved, place, key, V)
    if V.pool:
        own_along_value = load_vector(saved.along_value, place.batch, place.head, keys)[:, None]
        value_sum = zero_vector(V.outer)
    else:
        value = load_features(inputs.value, place.batch, key_head, keys, V.value_size)
        value_sum = zero_features(V.outer, V.value_size)

    key_sum = zero_features(V.outer, V.size)
    sums = zero_sums(V)
    for start in tl.range(place.inner_start, place.inner_stop, V.inner, num_stages=V.stages):
        rows = inner_tokens(work, place, start, V)
        query = load_features(inputs.query, place.batch, place.head, rows, V.size)
        tile = Tile(place, rows, keys, keys)
        logits, reused = tile_logits(key, query, inputs, prepared, tile, V, True)
        largest, factor, along_output = _saved_rows(saved, place, rows)
        below = logits - largest[None, :]
        if key.dtype == tl.float32 or len(V.kinds) > 0:
            # A transposed float32 product may differ in its last bit, which beside 1e10 would overflow `exp`.
            below = tl.minimum(below, 0.0, propagate_nan=tl.PropagateNan.ALL)
        shares = exponential(below, V) * factor[None, :]
        if V.pool:
            along_value = own_along_value
        else:
            upstream = load_features(saved.upstream, place.batch, place.head, rows, V.value_size)
            along_value = tl.dot(value, tl.trans(upstream), input_precision=V.precision)
        kept = shares
        if inputs.seed is not None:
            dropout = dropout_factors(inputs, salts, tile, True)
            kept, along_value = shares * dropout, along_value * dropout

        if of_value is not None:
            if V.pool:
                value_sum += tl.sum(kept, 1)
            else:
                value_sum = tl.dot(kept.to(upstream.dtype), upstream, value_sum, input_precision=V.precision)
        gradient = shares * (along_value - along_output[None, :])
        if of_key is not None:
            rounded = (score_gradient(gradient, inputs.terms, tile, reused, V, True) * lift).to(query.dtype)
            key_sum = tl.dot(rounded, query, key_sum, input_precision=V.precision)
            if of_query is not None:
                part = tl.dot(tl.trans(rounded), key, input_precision=V.precision) * (inputs.scale / lift)
                if not BULK:
                    addresses = features(of_query, place.batch, place.head, rows, V.size)
                    tl.atomic_add(addresses, part, mask=rows.valid[:, None], sem="relaxed")
                else:  # a tensor descriptor, whose copy engine adds the tile in the background
                    of_query.atomic_add(
                        [place.batch, place.head, start, 0], part.reshape(1, 1, V.inner, V.size)
                    )
        sums = differentiate_terms(sums, of_terms, inputs.terms, prepared, tile, gradient, reused, V, True)

    if of_key is not None:
        add_features(of_key, place, keys, key_sum * (inputs.scale / lift))
    if of_value is not None:
        if V.pool:
            value_sum = (
                value_sum[:, None] * load_row(saved.upstream, place.group, place.head, V.value_size)[None, :]
            )
        add_features(of_value, place, keys, value_sum)
    store_sums(sums, of_terms, inputs.terms, prepared, place, keys, V, True)
