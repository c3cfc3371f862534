"""A program in plain torch, on a block of pairs."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from sizegen._formula.values import COMPARISONS, DTYPES, TRANSCENDENTAL, Program


def _sqrt(x: Tensor) -> Tensor:
    """With every derivative 0 at 0."""
    return x.masked_fill(x == 0, 1).sqrt().masked_fill(x == 0, 0)


def _dividing(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda x, y: function(x, y if y.is_floating_point() else y.masked_fill(y == 0, 1))


_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **{
        name: getattr(torch, name)
        for name in (*COMPARISONS, *TRANSCENDENTAL, "where", "detach", "floor", "round")
    },
    **{
        name: getattr(torch, name)
        for name in ("add", "sub", "mul", "div", "neg", "abs", "minimum", "maximum")
    },
    **{name: getattr(torch, f"bitwise_{name}") for name in ("and", "or", "xor")},
    "shift_left": torch.bitwise_left_shift,
    "shift_right": torch.bitwise_right_shift,
    "remainder": _dividing(torch.remainder),
    "floor_divide": _dividing(lambda x, y: torch.floor_divide(x.detach(), y.detach())),
    "sqrt": _sqrt,
}


def evaluate(
    program: Program, inputs: Mapping[str, Any], device: torch.device, score: Tensor | None = None
) -> Tensor:
    """Broadcastable to `(..., H, L, S)`. `inputs` holds the numbers, and the operands in their roles' shapes."""
    results: list[Tensor] = []
    columns: dict[str, tuple[Tensor, ...]] = {}
    for operation, dtype_name, places, detail in program:
        dtype, arguments = DTYPES[dtype_name], [results[place] for place in places]
        if operation in ("number", "literal"):
            result = torch.full(
                (), inputs[detail] if operation == "number" else detail, dtype=dtype, device=device
            )
        elif operation == "column" and detail[0] == "head":
            result = inputs[detail[1]][:, detail[2], None, None]
        elif operation == "column":
            role, name, column = detail
            if name not in columns:
                columns[name] = inputs[name].unbind(-1)
            result = columns[name][column].unsqueeze(-1 if role == "query" else -2)
        elif operation == "look_up":
            table = inputs[detail]
            table = (
                table.double() if table.requires_grad and not table.is_mps else table
            )  # many pairs add to an entry
            result = table[torch.arange(len(table), device=device)[:, None, None], arguments[0]]
        elif operation in ("score", "cast"):
            result = arguments[0] if score is None or arguments else score
        elif operation == "wrap":
            result = (arguments[0] - detail[0]) % detail[1] + detail[0]
        elif detail == "first":
            x, bound = arguments
            result = torch.where(
                (x < bound if operation == "maximum" else x > bound) | (bound != bound), bound, x
            )
        else:
            result = _FUNCTIONS[operation](*arguments)
        results.append(result.to(dtype))
    return results[-1]
