"""What follows from a term's program: its bounds on tiles, and the coordinates that order its tokens."""

import functools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from sizegen._bias.intervals import Interval
from sizegen._bias.tables import table_range
from sizegen._formula import Program, Range, Step, axes_of, exactly, step_ranges, trace_pair
from sizegen._modes import constant_when_compiled

if TYPE_CHECKING:
    from sizegen._bias.term import Term


def program_of_pair(term: "Term") -> Program:
    """The encoding's `_pair`, traced for these numbers of columns and these dtypes."""
    kind, operands, real = term.kind, [], torch.float64
    for name, tensor in term.operands.items():
        operands.append((name, kind._roles[name].per, operator.index(tensor.shape[-1]), tensor.dtype))
        real = torch.float32 if tensor.dtype == torch.float32 else real
    dtypes = {int: torch.int64, float: real}
    numbers = [(name, dtypes.get(own, term.numbers[name])) for name, own in kind._number_types.items()]
    return _traced(kind._name, tuple(operands), tuple(numbers))


@constant_when_compiled
def _traced(name: str, operands: tuple[Any, ...], numbers: tuple[Any, ...]) -> Program:
    return _traced_once(name, operands, numbers)


@functools.lru_cache(maxsize=256)
def _traced_once(name: str, operands: tuple[Any, ...], numbers: tuple[Any, ...]) -> Program:
    from sizegen._bias.encoding import KINDS

    return trace_pair(KINDS[name]._pair, operands, numbers)  # type: ignore[arg-type]


def program_bound(term: "Term", offsets: Interval, boxes: Mapping[str, Interval]) -> Tensor:
    """`Encoding._bound`, by interval arithmetic."""
    device, program = offsets.low.device, term.program()

    def leaves(step: Step, inputs: Sequence[Range]) -> Range:
        if step.operation == "look_up":
            columns = Interval(*[end.expand(torch.broadcast_shapes(end.shape, (1, 1))) for end in inputs[0]])
            return table_range(term.operands[step.detail], columns)
        if step.operation != "column":
            return exactly(term.numbers.get(step.detail, math.nan), device)
        role, name, column = step.detail
        if role == "head":
            own = term.operands[name][:, column, None].double()
            return own, own
        return boxes[name].low[..., column], boxes[name].high[..., column]

    high = step_ranges(program, leaves, device)[-1][1]
    high = high.log() if program[-1].dtype == "bool" else high.nan_to_num(math.inf, math.inf, -math.inf)
    return high if high.ndim else high.view(1, 1)


def program_coordinates(term: "Term") -> tuple[Tensor, Tensor] | None:
    """The columns that the program sets against each other. Labels are stretched, so that they are split first."""
    axes = axes_of(term.program())
    columns = [[term.operands[name][:, :1, :, column].double() for name, column in axis[:2]] for axis in axes]
    if not columns:
        return None
    columns = [[x - keys.nan_to_num(0, 0, 0).median() for x in (queries, keys)] for queries, keys in columns]
    spread = max(keys.nan_to_num(0, 0, 0).abs().max() for _, keys in columns)
    scales = [4 * spread + 1 if axis.is_label else 1 for axis in axes]
    queries, keys = (
        torch.stack(
            torch.broadcast_tensors(*[x * scale for x, scale in zip(side, scales, strict=True)]), -1
        ).float()
        for side in zip(*columns, strict=True)
    )
    return queries, queries if queries.shape == keys.shape and torch.equal(queries, keys) else keys
