"""The term that holds a stored value for each pair: `attn_mask`, or a block of a user's bias."""

from typing import ClassVar

from torch import Tensor

from sizegen._bias.encoding import Encoding
from sizegen._bias.intervals import Interval
from sizegen._bias.roles import per_pair
from sizegen._bias.term import Term


class Dense(Encoding, name="dense"):
    """Entries in float32, float16 or bfloat16 are added. A bool of False hides its pair."""

    _roles: ClassVar = {"entries": per_pair(heads=True)}

    @staticmethod
    def _formula(rows: slice, cols: slice, entries: Tensor) -> Tensor:
        return entries

    @staticmethod
    def _bound(offsets: Interval, entries: Tensor) -> Tensor:
        if not entries.is_floating_point():
            return offsets.low.new_zeros(1, 1)
        stored = entries[tuple(slice(None) if stride else slice(1) for stride in entries.stride())]
        return stored.amax((0, 2, 3))[:, None]

    @classmethod
    def _restricted(cls, term: Term, rows: slice, keys: slice) -> Term:
        return term.take(rows, keys)

    @classmethod
    def term(cls, entries: Tensor) -> Term:
        return Term(cls, {"entries": entries}, {})
