"""Launches the backward pass, and adds up its programs' partial gradients in a fixed order."""

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from sizegen._ops.call import Call, Gradients, Kind, Rows, Term
from sizegen._ops.encodings import block_bytes
from sizegen._ops.triton import tilings
from sizegen._ops.triton.launch import Launch
from sizegen._ops.triton.packing import pack, varies_by_key_alone, view
from sizegen.kernels import structs
from sizegen.kernels.backward import Saved, key_gradients, prepare_keys, prepare_rows, query_gradients
from sizegen.kernels.structs import Inputs, View
from sizegen.kernels.tiles import padded


class _Partials:
    """Hands a kernel its buffers, one for each split, batch and head, and folds them into the gradients."""

    def __init__(self, call: Call, launch: Launch) -> None:
        self.call, self.launch = call, launch
        self.wanted = False
        self.pending: list[tuple[Tensor, Tensor]] = []

    def per_token(self, gradient: Tensor | None) -> View | None:
        """For a gradient of shape `(B|1, H or a divisor, tokens|1, columns)`, or the same without heads."""
        if gradient is None:
            return None
        gradient, work = gradient[:, None] if gradient.dim() == 3 else gradient, self.launch.work
        tokens = self.launch.outer_tokens
        if work.splits == 1 and gradient.shape[:3] == (work.batch, work.heads, tokens):
            self.wanted = True
            return view(gradient)
        return self._scratch(gradient, self.launch.partials(tokens, gradient.shape[3]))

    def per_pair(self, gradient: Tensor) -> View:
        work = self.launch.work
        shape = (work.batch, work.heads, work.rows, _panel_width(self.call, gradient))
        return self._scratch(gradient, gradient.new_zeros(shape))

    def per_table(self, kind: Kind, gradient: Tensor) -> View:
        if kind == Kind.OFFSET:
            partials = self.launch.partials(self.launch.work.tiles, gradient.shape[1])
        else:
            partials = self.launch.partials(gradient.shape[1], self.launch.outer_tokens).mT
        return self._scratch(gradient[None, :, None], partials)

    def fold(self) -> None:
        for gradient, partials in self.pending:
            batch, heads, tokens, columns = gradient.shape
            grouped = partials.unflatten(1, (heads, -1)).unflatten(0, (-1, batch))
            gradient += grouped.sum_to_size(1, batch, heads, 1, tokens, columns).view(gradient.shape)

    def _scratch(self, gradient: Tensor, partials: Tensor) -> View:
        self.wanted = True
        self.pending.append((gradient, partials))
        return view(partials)


def backward(call: Call, rows: Rows, upstream: Tensor, into: Gradients) -> None:
    pool, packed = upstream.dim() == 3, pack(call)
    wanted = [_by_side(call, term, buffers) for term, buffers in zip(call.terms, into.terms, strict=True)]
    at_once = tilings.has_single_pass(call, pool) and _one_pass_suffices(call, into, wanted)
    by_query = _Partials(call, Launch("queries", call, packed, pool))
    by_key = _Partials(call, Launch("both" if at_once else "keys", call, packed, pool))
    inputs = packed.inputs
    saved = _saved(call, inputs, rows, upstream, by_query.launch, by_key.launch)

    def table_for(side: _Partials, term: Term, gradient: Tensor | None) -> View | None:
        return (
            None if gradient is None or at_once != (side is by_key) else side.per_table(term.kind, gradient)
        )

    query_terms, key_terms = [], []
    for term, (of_table, of_rows, of_keys) in zip(call.terms, wanted, strict=True):
        is_panel = of_rows is not None and term.kind == Kind.DENSE
        row_view = (
            by_query.per_pair(of_rows) if of_rows is not None and is_panel else by_query.per_token(of_rows)
        )
        query_terms.append(structs.Term(table_for(by_query, term, of_table), row_view, None))
        key_terms.append(structs.Term(table_for(by_key, term, of_table), None, by_key.per_token(of_keys)))

    of_query = None if at_once else by_query.per_token(into.query)
    if by_query.wanted:
        by_query.launch.run(
            query_gradients, inputs=inputs, saved=saved, of_query=of_query, of_terms=tuple(query_terms)
        )
        by_query.fold()

    of_key, of_value = by_key.per_token(into.key), by_key.per_token(into.value)
    query_rows = _shared_rows(call, into.query, by_key.launch) if at_once and into.query is not None else None
    if by_key.wanted:
        by_key.launch.run(
            key_gradients,
            inputs=inputs,
            saved=saved,
            of_key=of_key,
            of_value=of_value,
            of_query=query_rows,
            BULK=isinstance(query_rows, TensorDescriptor),
            of_terms=tuple(key_terms),
        )
        by_key.fold()


def scratch_per_row(call: Call, into: Gradients) -> int:
    columns = 0
    for term, buffers in zip(call.terms, into.terms, strict=True):
        of_table, of_rows, _ = _by_side(call, term, buffers)
        if of_table is not None:
            columns += _table_columns(call, term.kind, of_table)
        if of_rows is not None and term.kind == Kind.DENSE:
            columns += _panel_width(call, of_rows)
    return _bytes_per_token(call, columns)


_Sides = tuple[Tensor | None, Tensor | None, Tensor | None]


def _by_side(call: Call, term: Term, buffers: tuple[Tensor | None, ...]) -> _Sides:
    """A term's gradient buffers as the kernels group them: of its table, its query side and its key side."""
    first = buffers[0]
    if term.kind == Kind.DENSE:
        by_key = first is not None and varies_by_key_alone(call, first)
        return (None, None, first.mT) if first is not None and by_key else (None, first, None)
    if term.kind == Kind.LOW_RANK:
        return None, first, buffers[1]
    if term.kind in (Kind.DISTANCE, Kind.RADIAL):
        return first, buffers[1], buffers[2]
    return first, None, None


def _one_pass_suffices(call: Call, into: Gradients, wanted: list[_Sides]) -> bool:
    """The key kernel can add up the query's gradient too, by atomics, so in no fixed order."""
    if torch.are_deterministic_algorithms_enabled():
        return False
    if into.query is None or into.key is None or any(of_rows is not None for _, of_rows, _ in wanted):
        return False
    tables = zip(call.terms, wanted, strict=True)
    columns = sum(
        _table_columns(call, term.kind, of_table) for term, (of_table, _, _) in tables if of_table is not None
    )
    return _bytes_per_token(call, columns) * call.key.shape[2] <= block_bytes(call)


def _table_columns(call: Call, kind: Kind, gradient: Tensor) -> int:
    """Partial sums for each outer token. Those of offsets are shared by a tile, which has at least 16."""
    return -(-gradient.shape[1] // (16 if kind == Kind.OFFSET and call.segments is None else 1))


def _bytes_per_token(call: Call, columns: int) -> int:
    return 4 * call.query.shape[0] * call.query.shape[1] * columns


def _panel_width(call: Call, mask: Tensor) -> int:
    return call.key.shape[2] if call.segments is None else mask.shape[3]


def _saved(
    call: Call, inputs: Inputs, rows: Rows, upstream: Tensor, by_query: Launch, by_key: Launch
) -> Saved:
    pool = upstream.dim() == 3
    # The gradient of a sum has stride 0, and tiles load several times faster from contiguous features.
    upstream = upstream if upstream.stride(-1) == 1 else upstream.contiguous()
    batch, heads, count, _ = call.query.shape
    saved = Saved(
        upstream=view(upstream[:, :, None] if pool else upstream),
        rows=view(rows.statistics.new_empty(batch, heads, count, 4)),
        along_value=view(rows.statistics.new_empty(batch, heads, call.key.shape[2])) if pool else None,
    )
    output, largest, reciprocal = map(view, (rows.output, *rows.statistics))
    by_query.run(
        prepare_rows,
        split=False,
        output=output,
        largest=largest,
        reciprocal=reciprocal,
        row_weight=inputs.row_weight,
        saved=saved,
    )
    if pool:
        by_key.run(
            prepare_keys, split=False, value=inputs.value, heads_per_key=inputs.heads_per_key, saved=saved
        )
    return saved


def _shared_rows(call: Call, gradient: Tensor, launch: Launch) -> View | TensorDescriptor:
    """The query's gradient, for every program of the key kernel to add to."""
    size = gradient.shape[3]
    # A descriptor clips a tile at the tensor's end, but not at a segment's. The interpreter cannot add to one.
    if not gradient.is_cpu and call.segments is None and size == padded(size):
        return TensorDescriptor.from_tensor(gradient, [1, 1, launch.tiling.inner, size])
    return view(gradient)
