"""The encoding of the offset between two positions of a sequence."""

from typing import ClassVar

from torch import Tensor

from sizegen._bias import (
    Encoding,
    Interval,
    Layout,
    Term,
    Tokens,
    look_up,
    offsets_of,
    per_head,
    position_of,
    require_position,
    shifted_in_runs,
    table_bound,
    visible_columns,
    warn_if_causal_ignores_start,
)
from sizegen.rpe._window import Window


class Offset(Encoding, name="offset"):
    """`table[h, clamp(j - i, -R, R) + R]`. T5's bias is of this form, with R = 128.

    Args:
        table: `(H, 2R + 1)`. An entry of -inf hides its pairs.
        query_start: The position of the first query, for decoding against cached keys.
    """

    _roles: ClassVar = {"table": per_head("(H, 2R + 1)")}
    _number_types: ClassVar = {"query_start": int}
    _decays = True

    def __init__(self, table: Tensor, *, query_start: int = 0) -> None:
        self.table = table
        self.query_start = query_start
        Offset._validate(self)

    def _validate(self) -> None:
        super()._validate()
        if self.table.shape[1] % 2 == 0:
            raise ValueError(f"table must have an odd number of columns, 2R + 1, not {self.table.shape[1]}")
        require_position("query_start", self.query_start)

    def _check(self, layout: Layout) -> None:
        warn_if_causal_ignores_start("Offset", self.query_start, layout)

    def _numbers(self) -> dict[str, int]:
        return {"query_start": position_of(self.query_start)}

    @staticmethod
    def _formula(rows: Tokens, cols: Tokens, table: Tensor, query_start: int) -> Tensor:
        reach = table.shape[1] // 2
        offsets = offsets_of(rows, cols, table.device) - query_start
        return look_up(table, offsets.clamp(-reach, reach) + reach).movedim(0, -3)

    @staticmethod
    def _bound(offsets: Interval, table: Tensor, query_start: int) -> Tensor:
        return table_bound(table, Interval(*(end + (table.shape[1] // 2 - query_start) for end in offsets)))

    @classmethod
    def _split(cls, term: Term, rows: list[int], keys: list[int]) -> list[Term]:
        return shifted_in_runs(term, ("query_start",), rows, keys)

    @classmethod
    def _cutoff(cls, term: Term) -> Term | None:
        table = term.operands["table"]
        (first, last), reach = visible_columns(table), table.shape[1] // 2
        if first == 0 and last == 2 * reach:
            return None
        left, right = None if first == 0 else reach - first, None if last == 2 * reach else last - reach
        return Window(left, right, query_start=term.numbers["query_start"])._on(table.device)
