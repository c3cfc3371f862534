"""The Triton back end: prepares calls for the kernels in `sizegen.kernels` and launches them."""

from sizegen._ops.triton.gradients import backward, scratch_per_row
from sizegen._ops.triton.outputs import forward

READS_TILED_WALKS = False

__all__ = ["READS_TILED_WALKS", "backward", "forward", "scratch_per_row"]
