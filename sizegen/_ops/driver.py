"""The forward and backward passes of a whole call, block by block on one back end."""

from torch import Tensor

from sizegen._ops import encodings
from sizegen._ops.blocks import Planner, call_rows, gradient_rows, saved_rows
from sizegen._ops.call import Backend, Call, Gradients, Rows


def forward(backend: Backend, call: Call, rows: Rows | None, pooled: Tensor | None) -> None:
    def visit(block: Call, start: int, stop: int) -> None:
        whole = stop - start == call.query.shape[2]
        backend.forward(block, rows if whole or rows is None else saved_rows(rows, start, stop), pooled)

    if not _is_empty(call):
        encodings.for_each_block(backend, call, visit)
    elif rows is not None:
        rows.output.zero_()
        rows.statistics.zero_()


def backward(backend: Backend, call: Call, rows: Rows, upstream: Tensor, into: Gradients) -> None:
    pooled = upstream.dim() == 3
    if call.row_weight is not None and not pooled:
        # Padding gives no gradient, even where a later layer sends it NaN.
        upstream = upstream.where(call.row_weight[:, None, :, None] > 0, 0)

    def run(block: Call, start: int, stop: int) -> None:
        if stop - start == call.query.shape[2]:  # views cost as much as a small call's arithmetic
            return backend.backward(block, rows, upstream, _beside_panels(into, block))
        backend.backward(
            block,
            saved_rows(rows, start, stop),
            upstream if pooled else upstream[:, :, start:stop],
            _beside_panels(gradient_rows(into, call, start, stop), block),
        )

    def visit(block: Call, start: int, stop: int) -> None:
        scratch, budget = (
            backend.scratch_per_row(block, _beside_panels(into, block)),
            encodings.block_bytes(call),
        )
        if scratch * (stop - start) <= budget:
            return run(block, start, stop)
        for begin, end in Planner(block).blocks(budget, cost_per_row=scratch):
            run(call_rows(block, begin, end), start + begin, start + end)

    if not _is_empty(call):
        encodings.for_each_block(backend, call, visit)


def _is_empty(call: Call) -> bool:
    return call.query.numel() == 0 or call.value.numel() == 0


def _beside_panels(buffers: Gradients, block: Call) -> Gradients:
    """A graph's term has changed its tensors for panels; only the first, its parameters, has a gradient."""
    terms = zip(buffers.terms, block.terms, strict=True)
    return buffers._replace(terms=tuple(own[: len(term.tensors)] for own, term in terms))
