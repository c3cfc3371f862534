"""The order in which shares travel. In step s, each rank works on the keys of the rank s places before it.

An owner sends its keys straight to each rank that can see any, and only the run that this rank can see. So no
share passes through a rank that does not need it.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from sizegen.distributed._ranks import Ranks, Transfers


class Step(NamedTuple):
    owner: int  # of the keys that this rank works on
    keys: slice  # those, counted over all tokens
    reader: int  # the rank that works on this rank's keys
    lent: slice  # those, counted within this rank's share


def steps_of(rank: int, seen: Sequence[Sequence[slice]], first_key: int) -> list[Step]:
    """`seen[r][o]` is what rank r sees of rank o's share. Step 0 is the rank's own.

    Idle steps stay: messages are matched by their order alone, so both ends must start them in the same one.
    """
    size, steps = len(seen), []
    for distance in range(size):
        owner, reader = (rank - distance) % size, (rank + distance) % size
        keys, lent = seen[rank][owner], seen[reader][rank]
        start = lent.start - first_key if length(lent) else 0
        steps.append(Step(owner, keys, reader, slice(start, start + length(lent))))
    return steps


def length(tokens: slice) -> int:
    return tokens.stop - tokens.start


def tour(ranks: Ranks, steps: Sequence[Step], own: Sequence[Tensor]) -> Iterator[tuple[Step, list[Tensor]]]:
    """Each step with its keys and values, while those of the next are on their way.

    The list is emptied when the step ends, so that at most two other shares exist at a time.
    """
    present = [tensor[:, :, steps[0].lent] for tensor in own]
    for step, following in zip(steps, [*steps[1:], None], strict=True):
        coming: list[Tensor] = []
        transfers = Transfers(ranks)
        if following is not None:
            lent = [tensor[:, :, following.lent] for tensor in own]
            coming, transfers = swap(ranks, lent, following.reader, length(following.keys), following.owner)
        yield step, present
        present.clear()
        transfers.wait()
        present = coming


def swap(
    ranks: Ranks, outgoing: Sequence[Tensor], to: int, tokens: int, source: int
) -> tuple[list[Tensor], Transfers]:
    """Starts to send these tensors, and to receive others like them with this many tokens."""
    incoming = [x.new_empty((*x.shape[:2], tokens, x.shape[3])) for x in outgoing]
    sends = [(to, tensor.contiguous()) for tensor in outgoing if tensor.numel()]
    return incoming, ranks.start(sends, [(source, tensor) for tensor in incoming if tensor.numel()])
