"""The last form of a program, which the C++ kernel interprets and from which Triton source is written.

Beside the operations that `expansions` leaves, there are `fma`, `gradient` (that of the logits), and these effects:

    add_to_logits (a, b)        adds a * b
    set_logits (a), hide (visible)
    to_column (a, b)            adds sign * a * b to a gradient; its detail is (role, operand, column, sign)
    to_table (index, a)         its detail is the operand
    to_score (a)                the gradient of the score, in place of that of the logits

The last three take a NaN for 0, unless the pair's own gradient is NaN. A `div` or `sqrt` with the detail "exact"
must be rounded correctly, and no product may be fused with a sum unless it is an `fma`.
"""

import functools
from collections import Counter
from typing import NamedTuple

from sizegen._formula import derivatives
from sizegen._formula.expansions import expanded
from sizegen._formula.values import (
    COMPARISONS,
    TRANSCENDENTAL,
    Program,
    Value,
    in_order,
    rewritten,
    values_of,
    written,
)


class Listing(NamedTuple):
    steps: Program
    forward: int  # so many steps give the logits. The others give the gradients.


@functools.lru_cache(maxsize=256)
def listing_of(program: Program, replaces: bool, trained: frozenset[str] | None) -> Listing:
    """`replaces` says that the result is the new logit. Without `trained`, there is no backward pass."""
    result = values_of(program)[-1]
    effects = [_effect(result, replaces)]
    if trained is not None and result.dtype != "bool":
        upstream = Value("gradient", "float32")
        found = dict(derivatives.gradients(result, upstream, trained))
        effects += [_sink(leaf, gradient) for leaf, gradient in found.items() if leaf.operation != "score"]
        if replaces:
            of_score = [gradient for leaf, gradient in found.items() if leaf.operation == "score"]
            effects.append(Value("to_score", "float32", of_score or [upstream.like(0)]))

    # Torch's functions are nearly always rounded correctly, and a last bit can decide a bucket or a comparison.
    order = in_order([result])
    rounded = set(
        in_order([x for x in order if x.operation in ("floor", "round", "floor_divide") or _truncates(x)])
    )
    compared = rounded | set(in_order([x for x in order if x.operation in COMPARISONS]))

    def lowered(old: Value, new: Value) -> Value:
        if old in rounded and old.operation in TRANSCENDENTAL:
            return expanded(Value(old.operation, "float64", [x.to("float64") for x in new.inputs])).to(
                old.dtype
            )
        if old in compared and old.is_float and old.operation in ("div", "sqrt", "add", "sub"):
            new.detail = "exact"
        return expanded(new)

    effects = rewritten(effects, lowered)
    uses = Counter(source for value in in_order(effects[:1]) for source in value.inputs)
    forward = set(in_order(effects[:1]))
    later = Counter(source for value in in_order(effects) if value not in forward for source in value.inputs)

    def fused(old: Value, new: Value) -> Value:
        if old.operation == "add" and old.is_float and old.detail is None:
            for place, source in enumerate(old.inputs):
                # The forward steps must not depend on what is trained, or the two passes' logits would differ.
                alone = uses[source] == 1 if old in forward else later[source] == 1 and source not in forward
                if source.operation == "mul" and alone:
                    return Value("fma", old.dtype, [*new.inputs[place].inputs, new.inputs[1 - place]])
        return new

    effects = rewritten(effects, fused)
    return Listing(written(effects), len(written(effects[:1])))


def _truncates(value: Value) -> bool:
    return value.operation == "cast" and not value.is_float and value.inputs[0].is_float


def _factors(value: Value) -> list[Value]:
    return list(value.inputs) if value.operation == "mul" else [value, value.like(1)]


def _effect(result: Value, replaces: bool) -> Value:
    if result.dtype == "bool":
        return Value("hide", "float32", [result])
    single = result.to("float32")
    return (
        Value("set_logits", "float32", [single])
        if replaces
        else Value("add_to_logits", "float32", _factors(single))
    )


def _sink(leaf: Value, gradient: Value) -> Value:
    if leaf.operation == "look_up":
        return Value("to_table", "float32", [leaf.inputs[0], gradient], leaf.detail)
    sign = 1
    while gradient.operation == "neg":
        sign, gradient = -sign, gradient.inputs[0]
    return Value("to_column", "float32", _factors(gradient), (*leaf.detail, sign))
