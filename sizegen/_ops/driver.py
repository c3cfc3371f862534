"""The forward and backward passes of a whole call, block by block on one back end."""

from torch import Tensor

from sizegen._ops import encodings
from sizegen._ops.blocks import Planner, call_rows, gradient_rows, saved_rows
from sizegen._ops.call import Backend, Call, Gradients, Rows


def is_empty(call: Call) -> bool:
    return call.query.numel() == 0 or call.value.numel() == 0


def forward(backend: Backend, call: Call, rows: Rows | None, pooled: Tensor | None) -> None:
    def visit(block: Call, start: int, stop: int) -> None:
        backend.forward(block, None if rows is None else saved_rows(rows, start, stop), pooled)

    if not is_empty(call):
        encodings.for_each_block(call, visit)
    elif rows is not None:
        rows.output.zero_()
        rows.statistics.zero_()


def backward(backend: Backend, call: Call, rows: Rows, upstream: Tensor, into: Gradients) -> None:
    pooled = upstream.dim() == 3
    if call.row_weight is not None and not pooled:
        # Padding gives no gradient, even where a later layer sends it NaN.
        upstream = upstream.where(call.row_weight[:, None, :, None] > 0, 0)

    def buffers_for(block: Call, start: int, stop: int) -> Gradients:
        buffers = gradient_rows(into, call, start, stop)
        # A graph's term has changed its tensors for panels; only the first, its parameters, has a gradient.
        terms = zip(buffers.terms, block.terms, strict=True)
        return buffers._replace(terms=tuple((*own, None, None)[: len(term.tensors)] for own, term in terms))

    def visit(block: Call, start: int, stop: int) -> None:
        scratch = backend.scratch_per_row(block, buffers_for(block, start, stop))
        parts = [(0, stop - start)]
        if scratch * (stop - start) > encodings.block_bytes(call):
            parts = Planner(block).blocks(encodings.block_bytes(call), cost_per_row=scratch)
        for begin, end in parts:
            first, last = start + begin, start + end
            backend.backward(
                call_rows(block, begin, end),
                saved_rows(rows, first, last),
                upstream if pooled else upstream[:, :, first:last],
                buffers_for(block, first, last),
            )

    if not is_empty(call):
        encodings.for_each_block(call, visit)
