"""The C++ back end: hands NumPy views of a call's tensors, by name, to csrc/cpu/attention."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sizegen import _native
from sizegen._attention.assembly import assembled
from sizegen._attention.call import FEATURES, Call, Gradients, Softmax
from sizegen._attention.plan import Plan, Side
from sizegen._bias import Term
from sizegen._formula import listing_of, narrowed

READS_COMPRESSED_PANELS = True
SIDES: tuple[Side, ...] = ("queries",)
PLANS_ON_HOST = True
_MODULE = _native.load("_attention_cpu")


def most_columns(name: str) -> float:
    return math.inf if name in _MODULE.TERMS else 0


def forward(call: Call, state: Softmax | None, pooled: Tensor | None) -> None:
    arrays = {"pooled": pooled} if state is None else {"pooled": pooled, **state._asdict()}
    _MODULE.forward(_described(call, arrays, {}), _native.instruction_set(), _native.thread_pool())


def backward(call: Call, state: Softmax, upstream: Tensor, into: Gradients) -> None:
    arrays = {
        "upstream": upstream[..., :-1] if call.lse else upstream,
        "lse_upstream": upstream[..., -1:] if call.lse else None,
        **state._asdict(),
        **{f"{name}_gradient": into.get(name) for name in FEATURES},
    }
    _MODULE.backward(_described(call, arrays, into), _native.instruction_set(), _native.thread_pool())


def repeater(call: Call, shape: tuple[int, ...]) -> Callable[..., Tensor]:
    """The forward pass of a float32 call with one term, for other features and operands of the same sizes."""
    described = _described(call, {}, {})
    term = described.pop("terms")[0]
    forms = [(name, view.shape, per_head) for name, view, _, per_head in term.pop("operands")]
    statistics = (2, *call.query.shape[:3])

    def repeat(query: Tensor, key: Tensor, value: Tensor, *operands: Tensor) -> Tensor:
        output = query.new_empty(shape)
        arrays = {
            "query": query.numpy(),
            "key": key.numpy(),
            "value": value.numpy(),
            "output": output.numpy(),
        }
        arrays["statistics"] = np.empty(statistics, np.float32)
        own = [
            (name, x.numpy().reshape(sizes), None, per_head)
            for x, (name, sizes, per_head) in zip(operands, forms, strict=True)
        ]
        told = described | {"arrays": arrays, "terms": [term | {"operands": own}]}
        _MODULE.forward(told, _native.instruction_set(), _native.thread_pool())
        return output

    return repeat


def logit_unit(call: Call) -> float:
    return 1.0


def sifted(call: Call) -> Plan:
    found = _MODULE.sift(_described(call, {}, {}), _native.instruction_set(), _native.thread_pool())
    keys, stops = map(torch.from_numpy, found)
    return call.plan("queries", _MODULE.TILE_ROWS, torch.int64).with_lists(keys, stops)


def scratch_per_row(call: Call) -> int:
    """Nothing: the kernels' memory depends on the number of threads, not of rows."""
    return 0


def _view(tensor: Tensor | None) -> np.ndarray | None:
    if tensor is None:
        return None
    # NumPy has no bfloat16, so the kernels read int16 as that.
    return (tensor.view(torch.int16) if tensor.dtype is torch.bfloat16 else tensor).numpy()


def _as_formula(
    term: Term, operands: list[Any], trained: frozenset[str] | None, heads: int
) -> dict[str, Any]:
    program = narrowed(term.program(), term.operands | term.numbers)
    by_head = frozenset(
        name
        for name, tensor in term.operands.items()
        if tensor.shape[0 if term.kind._roles[name].per == "head" else 1] > 1
    )
    listing = listing_of(program, term.kind._changes_score, trained)
    code = assembled(listing, tuple(term.operands), by_head if heads > 1 else None)
    own = [
        ("code", code.instructions, None, False),
        ("constants", code.constants_for(term.numbers), None, False),
    ]
    return {"name": "formula", "operands": operands + own, "numbers": code.sizes}


def _described(call: Call, arrays: dict[str, Any], into: Gradients) -> dict[str, Any]:
    arrays.update(
        query=call.query, key=call.key, value=call.value, log_mass=call.log_mass, row_weight=call.row_weight
    )
    terms, aligned = [], False
    for index, term in enumerate(call.terms):
        roles = term.kind._roles
        aligned = aligned or not term.kind._in_any_order
        operands = [
            (name, _view(tensor), _view(into.get((index, name))), name in roles and roles[name].per == "head")
            for name, tensor in term.in_float32().items()
        ]
        if (kernel := term.kind._cpu_kernel(term)) is None:
            trained = frozenset(name for name in roles if (index, name) in into) if into else None
            terms.append(_as_formula(term, operands, trained, call.query.shape[1]))
        else:
            terms.append({"name": kernel, "operands": operands, "numbers": term.numbers})
    plan = call.plan("queries", _MODULE.TILE_ROWS, torch.int64, aligned)
    return {
        "arrays": {name: _view(tensor) for name, tensor in arrays.items() if tensor is not None},
        "terms": terms,
        "plan": (*map(_view, plan[:4]), plan.width),
        "scale": call.scale,
        "causal": call.causal,
        "pool": call.pool,
        "first_row": call.first_row,
        "dropout": call.dropout,
        "seed": 0 if call.seed is None else int(call.seed),
    }
