"""What travels between the ranks, when, and for how long it is kept."""

import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import sizegen
from sizegen import rpe
from sizegen._attention import Backward, Forward
from sizegen.distributed._ranks import Ranks

SHARE = 128
ALL = torch.arange(3 * SHARE)


def _path():
    return sizegen.Graph(torch.stack([ALL[:-1], ALL[1:]]), len(ALL))


def _shuffled_line():
    return torch.cat([SHARE * rank + torch.randperm(SHARE) for rank in range(3)])[:, None].float()


# The options; and for each rank, from which ranks it receives keys, with their number where that is fixed.
LOCALITIES = {
    "none": (dict, [{1: SHARE, 2: SHARE}, {0: SHARE, 2: SHARE}, {0: SHARE, 1: SHARE}]),
    "causal": (lambda: {"is_causal": True}, [{}, {0: SHARE}, {0: SHARE, 1: SHARE}]),
    "window": (lambda: {"bias": rpe.Window(7, 2)}, [{1: 2}, {0: 7, 2: 2}, {1: 7}]),
    "ptr": (lambda: {"ptr": torch.tensor([0, SHARE, 300, len(ALL)])}, [{}, {2: 44}, {1: SHARE}]),
    "masses": (lambda: {"key_weights": (ALL < 100).float()}, [{}, {0: 100}, {0: 100}]),
    "mask": (lambda: {"attn_mask": ALL[:, None] - ALL >= SHARE + 28}, [{}, {0: 100}, {0: SHARE, 1: 100}]),
    "hops": (
        lambda: {"bias": rpe.ShortestPath(_path(), torch.tensor([[0, 0, 0, -torch.inf, -torch.inf]]))},
        [{1: 2}, {0: 2, 2: 2}, {1: 2}],
    ),
    "within": (lambda: {"bias": rpe.Within(_shuffled_line(), 3)}, [{1}, {0, 2}, {1}]),
    "mask_mod": (lambda: {"mask_mod": lambda b, h, i, j: (i - j).abs() < 5}, [{1}, {0, 2}, {1}]),
}


def received(group, name):
    found, start = {}, Ranks.start

    def watched(ranks, sends, receives):
        found.update((peer, tensor.shape[2]) for peer, tensor in receives if tensor.dim() == 4)
        return start(ranks, sends, receives)

    with mock.patch.object(Ranks, "start", watched):
        sizegen.distributed.attention(*torch.randn(3, 1, SHARE, 4), group=group, **LOCALITIES[name][0]())
    return found


@pytest.mark.parametrize("name", LOCALITIES)
def test_hidden_keys_are_not_sent(ranks, name):
    for found, expected in zip(ranks(3, received, name), LOCALITIES[name][1], strict=True):
        assert (found if isinstance(expected, dict) else set(found)) == expected


def held_during_work(group):
    """How many other ranks' keys exist, and how many were asked for so far, as each share's work begins."""
    storages, log, start = [], [], Ranks.start

    def watched(ranks, sends, receives):
        # Only keys have this head size, and they get no gradient that could be taken for them.
        storages.extend(weakref.ref(x.untyped_storage()) for _, x in receives if x.shape[-1] == 5)
        assert sum(storage() is not None for storage in storages) <= 2
        return start(ranks, sends, receives)

    def logged(add):
        def run(*arguments):
            log.append((sum(storage() is not None for storage in storages), len(storages)))
            return add(*arguments)

        return run

    query, key, value = torch.randn(1, 8, 5, requires_grad=True), torch.randn(1, 8, 5), torch.randn(1, 8, 3)
    with (
        mock.patch.object(Ranks, "start", watched),
        mock.patch.object(Forward, "add", logged(Forward.add)),
        mock.patch.object(Backward, "add", logged(Backward.add)),
    ):
        output = sizegen.distributed.attention(query, key, value.requires_grad_(), group=group)
        assert not any(storage() for storage in storages)
        output.sum().backward()
    dist.barrier(group)
    return log


def test_the_next_share_travels_during_the_work_and_no_third_is_held(ranks):
    logs = ranks(4, held_during_work)
    held, asked_for = [1, 2, 2, 1], [1, 2, 3, 3]
    assert logs == [list(zip(held * 2, asked_for + [3 + count for count in asked_for], strict=True))] * 4
