"""When a search for tiles repays its cost. These change the speed, and never the result."""

import torch

from sizegen._attention.call import Call

# Pairs of all heads, by type of device. A search takes a few milliseconds at least, and waits for a GPU.
LEAST_PAIRS = {"cpu": 2**23, "gpu": 2**30}
DECAY_FACTOR = 8  # a search for decay needs a call this much larger, since it is not reused
LEAST_KEYS = 768  # that an average row would otherwise visit
FEW_KEYS = 1024  # with no more for an average row, a pilot pass for decay cannot repay itself
LEAST_SAVING = 0.5  # the share of the sampled pairs that must be negligible
MOST_KEPT = 0.75  # visiting more than this share through lists is no faster than visiting all


def is_large(call: Call, pairs: float, factor: int = 1) -> bool:
    """`pairs` are those of one batch and head."""
    batch, heads, rows, _ = call.query.shape
    on_cpu = call.query.is_cpu
    return (
        batch * heads * pairs >= factor * LEAST_PAIRS["cpu" if on_cpu else "gpu"]
        and pairs >= max(LEAST_KEYS * rows, 1)
        and max(call.first_row + rows, call.key.shape[2]) < 2**31  # lists are int32
        and (on_cpu or not torch.cuda.is_current_stream_capturing())
    )
