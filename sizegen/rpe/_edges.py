"""The encoding that adds a value to the pairs of a list."""

import itertools
from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from sizegen._bias import (
    KEY_BITS,
    NO_PAIR,
    Encoding,
    Interval,
    Layout,
    Term,
    Tokens,
    per_head,
    positions_of,
    require_integers,
    sorted_edges,
    span_of,
    whole,
)
from sizegen._checks import require_device, require_tensor

_MOST_TOKENS = 2**31 - 2  # kernels hold a key in an int32
_SAMPLE_DEGREE = 8


class Edges(Encoding, name="edges"):
    """Adds `values[e, h]` where `(i, j) = edge_index[:, e]`. Other pairs get 0, and stay visible.

    Args:
        edge_index: `(2, E)` integers, in any order: the queries, and the keys. One list serves the whole batch.
        values: `(E, H)`. Those of a repeated edge add up, and -inf hides its pair.
    """

    # As `sorted_edges` gives them, with a column of the table for each entry.
    _roles: ClassVar = {"table": per_head("(H, E + 1)"), "pairs": whole(), "starts": whole()}

    def __init__(self, edge_index: Tensor, values: Tensor) -> None:
        self.edge_index = edge_index
        self.values = values
        Edges._validate(self)

    def _validate(self) -> None:
        require_tensor("edge_index", self.edge_index, "(2, E)", 2, 2)
        require_tensor("values", self.values, "(E, H)", 2, 2)
        require_integers("edge_index", self.edge_index)
        if self.edge_index.shape[0] != 2:
            raise ValueError(f"edge_index must have shape (2, E), not {tuple(self.edge_index.shape)}")
        rows, edges = self.values.shape[0], self.edge_index.shape[1]
        if rows != edges:
            raise ValueError(f"values must have a row for each of the {edges} edges, not {rows} rows")

    def _term(self, layout: Layout) -> Term:
        Edges._validate(self)
        require_device("Edges's edge_index", self.edge_index, layout)
        Edges._roles["table"].check("Edges", "values", self.values.T, layout)
        if layout.queries > _MOST_TOKENS or layout.keys > _MOST_TOKENS:
            raise ValueError(f"Edges takes at most {_MOST_TOKENS:,} tokens")
        entries, pairs, starts = sorted_edges(
            self.edge_index, layout.queries, layout.keys, layout.segments, layout.key_segments
        )
        values = self.values.T.to(layout.dtype)
        table = values.new_zeros(values.shape[0], pairs.shape[0])
        table = table.scatter_add(1, entries.expand_as(values), values)
        return Term(Edges, {"table": table, "pairs": pairs, "starts": starts}, {})

    def block(self, rows: slice, cols: slice) -> Tensor:
        """The bias between queries `rows` and keys `cols`, `(H, rows, cols)`."""
        (top, bottom), (left, right) = span_of("rows", rows), span_of("cols", cols)
        i, j = self.edge_index.long()
        inside = (top <= i) & (i < bottom) & (left <= j) & (j < right)
        values = self.values[inside].to(torch.promote_types(self.values.dtype, torch.float32))
        block = values.new_zeros(bottom - top, right - left, values.shape[1])
        return block.index_put((i[inside] - top, j[inside] - left), values, accumulate=True).permute(2, 0, 1)

    @staticmethod
    def _formula(rows: Tokens, cols: Tokens, table: Tensor, pairs: Tensor, starts: Tensor) -> Tensor:
        i, j = positions_of(rows, cols, table.device)
        wanted = i * 2**KEY_BITS + j
        entries = torch.searchsorted(pairs, wanted)
        found = table.gather(1, entries.view(1, -1).expand(table.shape[0], -1)).unflatten(1, wanted.shape)
        return found.where(pairs[entries] == wanted, 0).movedim(0, -3)

    @staticmethod
    def _bound(offsets: Interval, table: Tensor, pairs: Tensor, starts: Tensor) -> Tensor:
        return table.amax(1, keepdim=True)  # the last column is 0

    @classmethod
    def _split(cls, term: Term, rows: list[int], keys: list[int]) -> Sequence[Term]:
        table, pairs, starts = term.tensors()
        bounds, key_bounds = ([0, *itertools.accumulate(lengths)] for lengths in (rows, keys))
        counts = starts[bounds].diff().tolist()
        counts.append(len(pairs) - sum(counts))
        no_pair, parts = pairs.new_full((1,), NO_PAIR), []
        for (first, stop), first_key, own_table, own_pairs in zip(
            itertools.pairwise(bounds), key_bounds, table.split(counts, 1), pairs.split(counts), strict=False
        ):
            operands = {
                "table": torch.nn.functional.pad(own_table, (0, 1)),
                "pairs": torch.cat([own_pairs - (first << KEY_BITS | first_key), no_pair]),
                "starts": starts[first : stop + 1] - starts[first],
            }
            parts.append(Term(cls, operands, {}))
        return parts

    @classmethod
    def _restricted(cls, term: Term, rows: slice, keys: slice) -> Term:
        table, pairs, starts = term.tensors()
        first, stop = starts[[rows.start, rows.stop]].tolist()
        key = pairs[first:stop] % 2**KEY_BITS
        entries = first + ((keys.start <= key) & (key < keys.stop)).nonzero()[:, 0]
        own = torch.cat(
            [pairs[entries] - (rows.start << KEY_BITS | keys.start), pairs.new_full((1,), NO_PAIR)]
        )
        operands = {
            "table": torch.nn.functional.pad(table[:, entries], (0, 1)),
            "pairs": own,
            "starts": torch.searchsorted(entries, starts[rows.start : rows.stop + 1]),
        }
        return Term(cls, operands, {})

    @classmethod
    def _samples(cls, term: Term, bounds: list[int], generator: torch.Generator) -> dict[str, Tensor]:
        edges = [
            torch.randint(first, stop, (2, _SAMPLE_DEGREE * (stop - first)), generator=generator)
            for first, stop in itertools.pairwise(bounds)
        ]
        _, pairs, starts = sorted_edges(torch.cat(edges, 1), bounds[-1], bounds[-1], None, None)
        table = torch.randn(len(term.operands["table"]), len(pairs), generator=generator, dtype=torch.float32)
        return {"table": table, "pairs": pairs, "starts": starts}
