"""The public function: the ranks compare their arguments, and agree on which keys each needs of the others."""

import itertools
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from sizegen._attention import Features, Problem, visible_keys
from sizegen._modes import uncompiled
from sizegen.distributed._passes import Attend, Job
from sizegen.distributed._ranks import Ranks
from sizegen.distributed._tour import steps_of

_serials = itertools.count(1)


def attention(
    query: Tensor, key: Tensor, value: Tensor, *, group: "dist.ProcessGroup | None" = None, **options: Any
) -> Any:
    """`sizegen.attention` over the tokens of all ranks. Every rank must call it, and run its backward pass.

    Unpooled, the loss is the sum of the ranks' losses. Pooled, all ranks hold the same loss, which counts once.
    Every rank gets the whole gradient of a bias, a mask, the masses and the tensors that a function captures.

    Args:
        query: `(..., H, l, E)`: this rank's consecutive share of the queries, in the order of the ranks. It may
            have any length, even 0.
        key: `(..., H, s, E)`: its share of the keys.
        value: `(..., H, s, Ev)`.
        group: By default, all processes.
        **options: Those of `sizegen.attention`, alike on every rank. Masks, `bias`, masses and `ptr` cover all
            tokens, and positions count over all tokens.

    Returns:
        This rank's rows of the result in one process, or the whole pooled result. `lse` has this rank's rows.
    """
    return uncompiled(_attention)(query, key, value, group, options)


def _attention(
    query: Tensor, key: Tensor, value: Tensor, group: "dist.ProcessGroup | None", options: dict[str, Any]
) -> Any:
    ranks, alike, own = Ranks(group, getattr(query, "device", torch.device("cpu"))), {}, None
    with ranks.until_next_meeting():
        features = Features(query, key, value, options)
        alike, own = features.described(), (*features.lengths(), next(_serials))
    row_counts, key_counts, serials = zip(*ranks.meet("a new call", alike, own), strict=True)
    rows, shares = _runs(row_counts)[ranks.rank], _runs(key_counts)

    needs = None
    with ranks.until_next_meeting():
        problem = Problem(features, rows, shares[ranks.rank], (sum(row_counts), sum(key_counts)), options)
        inputs, of_biases = problem.whole.inputs()
        alike = problem.described() | {
            "the fingerprint of bias, attn_mask, score_mod and mask_mod": of_biases
        }
        needs = [(keys.start, keys.stop) for keys in visible_keys(problem.whole, rows, shares)]
    seen = [[slice(*keys) for keys in own] for own in ranks.meet(f"call {serials[0]}", alike, needs)]

    job = Job(ranks, problem, steps_of(ranks.rank, seen, problem.keys.start), serials[0], of_biases)
    return problem.returned(*Attend.apply(job, *problem.features, problem.row_weight, *inputs))


def _runs(lengths: Iterable[int]) -> list[slice]:
    return [slice(*run) for run in itertools.pairwise([0, *itertools.accumulate(lengths)])]
