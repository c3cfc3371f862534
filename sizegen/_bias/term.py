"""A term is an encoding in a checked call: its operands by name, each in the shape that its role gives."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from sizegen._bias.intervals import Interval
from sizegen._bias.points import POINT_ROLES, near_the_origin
from sizegen._bias.programs import program_bound, program_of_pair
from sizegen._bias.roles import Tokens
from sizegen._formula import Program, evaluate, from_its_root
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
            if (
                own == dtype
                or role.integer
                or role.per == "whole"
                or (role.per == "pair" and own != torch.float64)
            ):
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

    def formula(self, rows: Tokens, cols: Tokens, score: Tensor | None = None) -> Tensor:
        """`block`, of a term that holds only those tokens. One that changes the score needs it."""
        device = next((x.device for x in (score, *self.tensors()) if x is not None), torch.device("cpu"))
        with without_autocast(device):
            if self.kind._has_program():
                return evaluate(self.program(), self.operands | self.numbers, device, score)
            return self.kind._formula(rows, cols, **self.operands, **self.numbers)

    def at_distance(self, lengths: Tensor) -> Tensor:
        """`formula`, from the distances `(..., 1, rows, cols)`. The operands that make those go unread."""
        if self.kind._has_program():
            return evaluate(
                from_its_root(self.program()), self.operands | self.numbers, lengths.device, lengths
            )
        others = {name: x for name, x in self.operands.items() if name not in POINT_ROLES}
        return self.kind._at_distance(lengths, **others, **self.numbers)

    def program(self) -> Program:
        """Of a term without hand-written kernels."""
        return program_of_pair(self) if self.kind._program is None else self.kind._program

    def bound(self, offsets: Interval, boxes: Mapping[str, Interval]) -> Tensor:
        """`Encoding._bound`, given the per-token operands' boxes on each tile."""
        if self.kind._bound is not None:
            return self.kind._bound(offsets, **{**self.operands, **boxes}, **self.numbers)
        if self.kind._has_program():
            return program_bound(self, offsets, boxes)
        return torch.full_like(offsets.low, torch.inf)

    def coordinates(self) -> tuple[Tensor, Tensor] | None:
        return self.kind._coordinates(self)

    def in_float32(self) -> dict[str, Tensor]:
        """The operands for a kernel. Beside float64 coordinates, `<name>_rest` holds what rounding lost."""
        operands = self.operands
        for name, role in () if self.kind._has_program() else self.kind._roles.items():
            if role.coordinates and operands[name].dtype == torch.float64:
                rounded = operands[name].float()
                rest = (operands[name] - rounded).float().nan_to_num_(0, 0, 0)
                operands = operands | {name: rounded, f"{name}_rest": rest}
        return operands
