"""Writes a formula as the code that the C++ kernel interprets. csrc/cpu/attention/instruction.h gives its form."""

import functools
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from sizegen import _native
from sizegen._formula import Listing, Step

_MODULE = _native.load("_attention_cpu")
_NAMES = {"and": "bit_and", "or": "bit_or", "xor": "bit_xor", "number": "constant", "literal": "constant"}
_EFFECTS = {
    **dict.fromkeys(["add_to_logits", "set_logits", "hide"], "logits"),
    **dict.fromkeys(["to_column", "to_table", "to_score"], "gradients"),
}
_OF_KEYS = ("key", "query_less_key", "key_less_query")  # as cheap to make again as to read from a tile
# About how many vector instructions an operation takes, where that is more than 2.
_COSTS = {"sqrt": 24, "div": 20, "floor_divide": 60, "exp": 14, "log": 20, "look_up": 10}
_COSTS |= dict.fromkeys(["sin", "cos", "erf"], 50)
_MOST_SHARED_TILES = 8


class _Register(NamedTuple):
    store: str
    offset: int = 0
    lines_per_key: int = 0


class Code(NamedTuple):
    instructions: np.ndarray
    sizes: dict[str, int]  # where each section ends, the lines of all registers, and what the heads share
    constants: list[Step]

    def constants_for(self, numbers: Mapping[str, Any]) -> np.ndarray:
        bits = np.zeros(len(self.constants) + 1, np.int64)
        for place, step in enumerate(self.constants):
            own = bits.view(np.float64) if step.dtype[0] == "f" else bits
            own[place] = numbers[step.detail] if step.operation == "number" else step.detail
        return bits


@functools.lru_cache(maxsize=256)
def assembled(listing: Listing, operands: tuple[str, ...], by_head: frozenset[str] | None) -> Code:
    """`by_head` names the operands that differ between heads. It is None if there is one head."""
    steps = [_native_step(step, listing) for step in listing.steps]
    by_pair: list[bool] = []
    for step in steps:
        varies = step.operation in (*_OF_KEYS, *_EFFECTS, "score", "gradient")
        by_pair.append(varies or any(by_pair[place] for place in step.inputs))

    def with_sources(roots: set[int], given: set[int]) -> list[int]:
        needed = set(roots)
        for place in reversed(range(len(steps))):
            if place in needed:
                needed.update(x for x in steps[place].inputs if by_pair[x] and x not in given)
        return sorted(needed)

    def section(places: range, given: set[int]) -> list[int]:
        return with_sources({place for place in places if steps[place].operation in _EFFECTS}, given)

    def lasting(places: list[int]) -> set[int]:
        return {place for place in places if steps[place].operation not in _OF_KEYS}

    shared = set() if by_head is None else _worth_sharing(steps, by_pair, by_head)
    common = with_sources(shared, set())
    forward = section(range(listing.forward), shared)
    backward = section(range(listing.forward, len(steps)), shared | lasting(forward))
    kept = lasting(forward).intersection(x for place in backward for x in steps[place].inputs)

    scaled = _scaled_value(steps, by_pair, listing.forward - 1)
    kept |= set() if scaled is None else {scaled}
    stores = dict.fromkeys(kept, "tile") | dict.fromkeys(shared, "shared")

    writer = _Writer(steps, operands)
    for place in range(len(steps)):
        if not by_pair[place]:
            writer.write(place, writer.new("line", steps[place]))
    sizes = {"rows": len(writer.rows)}
    for name, places in (("shared", common), ("forward", forward), ("backward", backward)):
        writer.write_section(places, stores)
        sizes[name] = len(writer.rows)
    sizes |= {
        "lines": writer.lines,
        "scaled": -1 if scaled is None else steps[listing.forward - 1].inputs.index(scaled),
        "shared_tiles": writer.shared_tiles,
        "shared_cost": sum(_COSTS.get(steps[place].operation, 2) for place in common),
    }
    return Code(np.array(writer.rows, np.int32), sizes, writer.constants)


def _scaled_value(steps: list[Step], by_pair: list[bool], last: int) -> int | None:
    """The value of pairs, if the logits gain that times a number of the head."""
    if steps[last].operation != "add_to_logits":
        return None
    for value, factor in (steps[last].inputs, steps[last].inputs[::-1]):
        is_stored = by_pair[value] and steps[value].operation not in _OF_KEYS
        if is_stored and steps[factor].operation in ("head", "number", "literal"):
            return value
    return None


def _worth_sharing(steps: list[Step], by_pair: list[bool], by_head: frozenset[str]) -> set[int]:
    """The last values of pairs that are the same for all heads."""
    differs: list[bool] = []
    for step in steps:
        operand = step.detail if step.operation == "look_up" else None
        operand = step.detail[1] if step.operation in (*_OF_KEYS, "query", "head") else operand
        own = step.operation in (*_EFFECTS, "score", "gradient") or operand in by_head
        differs.append(own or any(differs[place] for place in step.inputs))
    last = {
        place
        for step, step_differs in zip(steps, differs, strict=True)
        for place in step.inputs
        if step_differs and by_pair[place] and not differs[place] and steps[place].operation not in _OF_KEYS
    }
    return last if sum(_width(steps[place]) for place in last) <= _MOST_SHARED_TILES else set()


def _native_step(step: Step, listing: Listing) -> Step:
    if step.operation == "column":
        return step._replace(operation=step.detail[0])
    if step.operation == "sub":
        for side, name in enumerate(("key_less_query", "query_less_key")):
            key, other = (listing.steps[step.inputs[own]] for own in (side, 1 - side))
            if key.operation == other.operation == "column" and key.detail[0] == "key" != other.detail[0]:
                return Step(name, step.dtype, (step.inputs[1 - side],), key.detail)
    return step


class _Writer:
    def __init__(self, steps: list[Step], operands: tuple[str, ...]) -> None:
        self.steps, self.operands = steps, operands
        self.rows: list[list[int]] = []
        self.constants: list[Step] = []
        self.lines = 2  # an input that an operation lacks reads these
        self.shared_tiles = 0
        self.registers: dict[int, _Register] = {}
        self.free: dict[int, list[_Register]] = defaultdict(list)  # strips, by the width of their values

    def new(self, store: str, step: Step) -> _Register:
        width = _width(step)
        if store == "strip" and self.free[width]:
            return self.free[width].pop()
        if store == "shared":
            self.shared_tiles += width
            return _Register(store, (self.shared_tiles - width) * _MODULE.TILE_KEYS, width)
        register = _Register(store, self.lines, width if store == "tile" else 0)
        self.lines += width * {"line": 1, "strip": _MODULE.STRIP_KEYS, "tile": _MODULE.TILE_KEYS}[store]
        return register

    def write_section(self, places: list[int], stores: dict[int, str]) -> None:
        """`stores` says where the values go that a later section reads."""
        last_use = {source: place for place in places for source in self.steps[place].inputs}
        for place in places:
            step = self.steps[place]
            if step.operation in ("score", "gradient"):
                self.registers[place] = _Register("logits" if step.operation == "score" else "gradients")
                if place in stores:  # the logits will take its place
                    self.write(place, self.new("tile", step), Step("cast", "float32", (place,), None))
            elif step.operation in _EFFECTS:
                self.write(place, _Register(_EFFECTS[step.operation]))
            else:
                self.write(place, self.new(stores.get(place, "strip"), step))
            for source in set(step.inputs):
                if last_use[source] == place and self.registers[source].store == "strip":
                    self.free[_width(self.steps[source])].append(self.registers[source])

    def write(self, place: int, result: _Register, step: Step | None = None) -> None:
        step = step or self.steps[place]
        name, detail, operand, column, sign = _NAMES.get(step.operation, step.operation), step.detail, 0, 0, 1
        if name == "constant":
            column = len(self.constants)
            self.constants.append(step)
        elif name in ("look_up", "to_table"):
            operand = self.operands.index(detail)
        elif name in (*_OF_KEYS, "query", "head", "to_column"):
            operand, column = self.operands.index(detail[1]), detail[2]
            if name == "to_column":
                name, sign = f"to_{detail[0]}", detail[3]
        dtypes = step.dtype, self.steps[step.inputs[-1]].dtype if step.inputs else step.dtype
        inputs = [self.registers[source] for source in step.inputs] + [_Register("line")] * (
            3 - len(step.inputs)
        )
        row = [
            _MODULE.OPERATIONS.index(name),
            *[_MODULE.TYPES.index(x.replace("bool", "int32")) for x in dtypes],
        ]
        for register in (result, *inputs):
            row += [_MODULE.STORES.index(register.store), *register[1:]]
        self.rows.append([*row, operand, column, sign])
        self.registers[place] = result


def _width(step: Step) -> int:
    return 2 if step.dtype.endswith("64") else 1
