"""A term is an encoding in a checked call: its operands by name, each in the shape that its role gives."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from sizegen._bias.intervals import Interval
from sizegen._bias.points import near_the_origin
from sizegen._bias.roles import Tokens
from sizegen._modes import without_autocast

if TYPE_CHECKING:
    from sizegen._bias.encoding import Encoding


class Term(NamedTuple):
    kind: "type[Encoding]"
    operands: dict[str, Tensor]  # in the order of `kind._roles`
    numbers: dict[str, Any]

    def tensors(self) -> list[Tensor]:
        return list(self.operands.values())

    def take(self, rows: Tokens, keys: Tokens | None = None) -> "Term":
        """Slices or permutes the tokens. Positions are not operands, so they do not follow."""
        operands = {}
        for name, role in self.kind._roles.items():  # torch.compile pins a slice in a comprehension
            operands[name] = role.take(self.operands[name], rows, keys)
        return Term(self.kind, operands, self.numbers)

    def cleared(self, real_queries: Tensor | None, real_keys: Tensor) -> "Term":
        roles = self.kind._roles
        operands = {
            name: roles[name].cleared(x, real_queries, real_keys) for name, x in self.operands.items()
        }
        return Term(self.kind, operands, self.numbers)

    def cast(
        self,
        dtype: torch.dtype,
        real_keys: Tensor | None = None,
        segments: Tensor | None = None,
        row_segments: Tensor | None = None,
    ) -> "Term":
        """Operands in `dtype`, except that no coordinate is rounded and no operand of pairs is widened."""
        operands, coordinates, exact = dict(self.operands), [], True
        for name, role in self.kind._roles.items():
            own = operands[name].dtype
            if role.coordinates:
                coordinates.append(name)
                exact = exact and (own == dtype or (own.is_floating_point and own != torch.float64))
            if own == dtype or role.per == "whole" or (role.per == "pair" and own != torch.float64):
                continue
            operands[name] = operands[name].to(dtype)
        if not exact:
            wide = near_the_origin(
                [self.operands[name] for name in coordinates], real_keys, segments, row_segments
            )
            operands.update(zip(coordinates, wide, strict=True))
        return Term(self.kind, operands, self.numbers)

    def block(self, rows: slice, cols: slice) -> Tensor:
        """The formula on these pairs. A bool result marks the visible ones."""
        return self.take(rows, cols).formula(rows, cols)

    def formula(self, rows: Tokens, cols: Tokens) -> Tensor:
        """`block`, of a term that holds only those tokens."""
        with without_autocast(self.tensors()[0].device):
            return self.kind._formula(rows, cols, **self.operands, **self.numbers)

    def bound(self, offsets: Interval, boxes: Mapping[str, Interval]) -> Tensor:
        """`Encoding._bound`, given the per-token operands' boxes on each tile."""
        return self.kind._bound(offsets, **{**self.operands, **boxes}, **self.numbers)

    def coordinates(self) -> tuple[Tensor, Tensor] | None:
        """Of the queries and the keys. Tokens that are close in these see the same others."""
        found = {role.per: self.operands[name] for name, role in self.kind._roles.items() if role.coordinates}
        return (found["query"], found["key"]) if found else None

    def in_float32(self) -> dict[str, Tensor]:
        """The operands for a kernel. Beside float64 coordinates, `<name>_rest` holds what rounding lost."""
        operands = self.operands
        for name, role in self.kind._roles.items():
            if role.coordinates and operands[name].dtype == torch.float64:
                rounded = operands[name].float()
                rest = (operands[name] - rounded).float().nan_to_num_(0, 0, 0)
                operands = operands | {name: rounded, f"{name}_rest": rest}
        return operands
