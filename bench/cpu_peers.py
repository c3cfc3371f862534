"""The fastest exact ways to attend with a distance bias in plain torch, on a CPU."""

import functools

import torch
from cpu_problems import step
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

CHUNK_SIZES = (64, 128, 256, 512, 1024)
TRIAL_PAIRS = 2**28
FLEX_BLOCK = 512


def distance_bias(query_points, key_points, weight):
    return (weight[:, None, None] * torch.cdist(query_points, key_points))[None]


def _attend_chunk(query, key, value, query_points, key_points, weight):
    return scaled_dot_product_attention(query, key, value, distance_bias(query_points, key_points, weight))


def stored_sdpa(query, key, value, points, weight):
    """SDPA with the whole bias in memory."""
    return _attend_chunk(query, key, value, points, points, weight)


def chunked_sdpa(query, key, value, points, weight, chunk, recompute=True):
    """SDPA on `chunk` rows at a time, each with its own bias. Memory is linear if the backward pass recomputes."""
    attend = _attend_chunk
    if weight.requires_grad and recompute:
        attend = functools.partial(checkpoint, attend, use_reentrant=False)
    chunks = zip(query.split(chunk, -2), points[: query.shape[-2]].split(chunk), strict=True)
    return torch.cat(
        [attend(rows, key, value, row_points, points, weight) for rows, row_points in chunks], -2
    )


def best_chunk(best_time, query, key, *rest):
    """A short trial misleads, since the allocator takes a while to settle on reusing a chunk's memory or not."""
    rows = query[..., : TRIAL_PAIRS // key.shape[-2], :]
    rounds = 1 if rows.shape[-2] * key.shape[-2] > TRIAL_PAIRS / 4 else 3
    return min(
        CHUNK_SIZES,
        key=lambda chunk: best_time(lambda: step(chunked_sdpa, rows, key, *rest, chunk=chunk), rounds),
    )


def distance_score(points, weight):
    x, y, z = (axis.clone() for axis in points.T)

    def add_distance(score, batch, head, i, j):
        return score + weight[head] * ((x[i] - x[j]) ** 2 + (y[i] - y[j]) ** 2 + (z[i] - z[j]) ** 2).sqrt()

    return add_distance


def compiled_flex(score_mod, tokens):
    """FlexAttention, which has no backward pass on a CPU."""
    # Without a mask of blocks, here all of them full, each thread would allocate all the logits.
    count = -(-tokens // FLEX_BLOCK)
    every = torch.arange(count, dtype=torch.int32).repeat(1, 1, count, 1)
    counts = torch.full((1, 1, count), count, dtype=torch.int32)
    mask = BlockMask.from_kv_blocks(
        counts * 0, every, counts, every.clone(), BLOCK_SIZE=FLEX_BLOCK, seq_lengths=(tokens, tokens)
    )
    torch.compiler.reset()  # after eight shapes it would stop compiling
    compiled = torch.compile(flex_attention, dynamic=False)
    return functools.partial(compiled, score_mod=score_mod, block_mask=mask)
