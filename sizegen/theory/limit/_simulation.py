"""Two ways to make a short word on which a model does nearly what it does on a long one.

Both keep the last `window` + 1 tokens, and every kept token's position modulo the period.
"""

import numpy as np
import torch
from torch import Tensor

from sizegen._checks import require_count
from sizegen.theory.limit._indices import attainable_logits, is_tie
from sizegen.theory.limit._model import LimitTransformer


def match_frequencies(model: LimitTransformer, word: Tensor, length: int) -> Tensor:
    """For one layer: at most `length` tokens, with the proportions of those that the last query attends to.

    At finite precision those are the tokens of the largest logit, however rare they are.
    """
    tokens, period, kept = _checked(model, word, length), model.period, model.window + 1
    attended = _attended(model, tokens)
    if len(tokens) <= length:
        return word
    head = tokens[:-kept]
    counts = np.zeros(attended.shape)
    np.add.at(counts, (np.arange(1, len(head) + 1) % period, head), 1)
    residues = np.arange(1, length - (length - len(tokens)) % period - kept + 1) % period
    slots = np.bincount(residues, minlength=period)
    wanted, others = counts * attended, counts * ~attended
    wanted *= min(1, (slots / np.maximum(wanted.sum(1), 1)).min())
    short = np.empty(len(residues), dtype=tokens.dtype)
    for residue in range(period):
        filler = others[residue] if others[residue].any() else counts[residue]
        shares = wanted[residue] + filler / filler.sum() * (slots[residue] - wanted[residue].sum())
        ends = np.floor(shares.cumsum() + 0.5)
        short[residues == residue] = np.searchsorted(ends, np.arange(slots[residue]), side="right")
    return word.new_tensor(np.concatenate([short, tokens[-kept:]]))


def keep_blocks(model: LimitTransformer, word: Tensor, length: int, *, seed: int = 0) -> Tensor:
    """For two layers: about `length` tokens, in blocks that a two-state Markov chain keeps or drops.

    Blocks preserve local patterns, and their spread preserves the running frequencies. A mean block of
    `length`^(1/3) periods balances the two errors.
    """
    tokens, period = _checked(model, word, length), model.period
    if len(tokens) <= length:
        return word
    units = (len(tokens) - model.window - 1) // period
    share = max(length - (len(tokens) - units * period), 1) / (units * period)
    mean_kept = max(length ** (1 / 3), share / (1 - share))  # a gap is at least one unit long
    leave = {True: 1 / mean_kept, False: min(1, share / (1 - share) / mean_kept)}
    random = np.random.default_rng(seed)
    keep = np.ones(len(tokens), dtype=bool)
    start, keeping = 0, bool(random.random() < share)
    while start < units:
        stop = min(start + random.geometric(leave[keeping]), units)
        keep[start * period : stop * period] = keeping
        start, keeping = stop, not keeping
    return word.new_tensor(tokens[keep])


def _checked(model: LimitTransformer, word: Tensor, length: int) -> np.ndarray:
    require_count("length", length, minimum=model.window + 2 * model.period)
    if word.dim() != 1:
        raise ValueError(f"word must have shape (N,), not {tuple(word.shape)}")
    model._check(word)
    return word.cpu().long().numpy()


def _attended(model: LimitTransformer, tokens: np.ndarray) -> np.ndarray:
    """By residue and token: whether some head's last query attends to such a key outside the window."""
    near, far = (logits[:, len(tokens) % model.period, tokens[-1]] for logits in attainable_logits(model))
    head, tail = tokens[: -model.window - 1], torch.tensor(tokens[::-1][: model.window + 1].tolist())
    present = np.zeros(far.shape[1:], dtype=bool)
    present[np.arange(1, len(head) + 1) % model.period, head] = True
    if model.precision is None:
        return present
    far = far.masked_fill(torch.from_numpy(~present), -torch.inf)
    largest = torch.maximum(far.amax((1, 2)), near[:, torch.arange(len(tail)), tail].amax(1))
    return is_tie(largest[:, None, None] - far).any(0).numpy()
