"""The kernels' dropout masks in plain torch, bit for bit. Each is a hash of the seed and of a pair's position."""

import numpy as np
import torch
from torch import Tensor

from sizegen._attention.call import Call
from sizegen._attention.second.tiles import Tiles

_WORD = 2**32 - 1


def factors(backend: str, call: Call, tiles: Tiles) -> Tensor:
    """`(N, H, rows, keys)`: 0 for a dropped pair, and 1 / (1 - p) for a kept one."""
    batch, head = (
        tiles.batch.view(-1, 1, 1, 1),
        torch.arange(call.query.shape[1]).to(tiles.batch).view(-1, 1, 1),
    )
    rows, keys = (call.first_row + tiles.rows)[:, None, :, None], tiles.keys[:, None, None]
    return {"cpu": _kept_on_cpu, "triton": _kept_in_triton}[backend](
        call, batch, head, rows, keys
    ).float() / (1 - call.dropout)


def _kept_on_cpu(call: Call, batch: Tensor, head: Tensor, rows: Tensor, keys: Tensor) -> Tensor:
    """As csrc/cpu/attention/dropout.h."""
    assert call.seed is not None
    of_row = _split_mix(_split_mix(_split_mix(_split_mix(call.seed) + batch) + head) + rows)
    of_key = _split_mix(_split_mix(~call.seed) + keys)
    bits = (of_row ^ of_key) * 0x9E3779B1 & _WORD
    bits = ((bits ^ bits >> 16) + (of_row >> 32)) * 0x85EBCA6B & _WORD
    return bits >= int(call.dropout * 2**32)


def _split_mix(words: Tensor) -> Tensor:
    x = words.numpy().view(np.uint64) * 0x9E3779B97F4A7C15
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9
    x = (x ^ x >> 27) * 0x94D049BB133111EB
    return torch.from_numpy((x ^ x >> 31).view(np.int64))


def _kept_in_triton(call: Call, batch: Tensor, head: Tensor, rows: Tensor, keys: Tensor) -> Tensor:
    """As kernels/logits.py."""
    assert call.seed is not None
    for_rows, for_keys = _philox(call.seed, batch * call.query.shape[1] + head)
    bits = _scramble(_scramble(rows + for_rows) ^ _scramble(keys * 0x9E3779B1 + for_keys))
    return bits >> 3 >= int(call.dropout * 2**29)


def _philox(seed: Tensor, counter: Tensor) -> tuple[Tensor, Tensor]:
    """The first two words of Philox 4x32-10, as `tl.randint4x` gives them."""
    low, high = seed & _WORD, seed >> 32 & _WORD
    a, b, c, d = counter, *[torch.zeros_like(counter)] * 3
    for _ in range(10):
        of_a, of_c = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = (
            (of_c >> 32 & _WORD) ^ b ^ low,
            of_c & _WORD,
            (of_a >> 32 & _WORD) ^ d ^ high,
            of_a & _WORD,
        )
        low, high = (low + 0x9E3779B9) & _WORD, (high + 0xBB67AE85) & _WORD
    return a, b


def _scramble(word: Tensor) -> Tensor:
    word = word & _WORD
    word = (word ^ word >> 16) * 0x85EBCA6B & _WORD
    word = (word ^ word >> 13) * 0xC2B2AE35 & _WORD
    return word ^ word >> 16
