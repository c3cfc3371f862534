"""Looks in SASS for the ways in which ptxas 12 is known to miscompile wgmma, the matrix product of sm_90."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from triton.compiler import CompiledKernel

from gpu_sim.sass import INSTRUCTION_BYTES, Code, Instruction, disassemble, successors

_SWIZZLED_HIGH_WORDS = {0x40000040, 0x80000020, 0xC0000010}  # of descriptors of 128-, 64- and 32-byte rows
_MOVES = {"UMOV", "R2UR", "MOV", "IMAD.MOV.U32", "IMAD.U32"}
_MAX_STATES = 400_000
_WORD = 0xFFFFFFFF

Constants = dict[str, int]  # by register name


class Hazard(NamedTuple):
    what: str
    address: int
    instruction: str


def hazards(kernel: CompiledKernel) -> list[Hazard]:
    """Signs that the kernel's machine code does not do what its PTX says. Needs `install(assemble=True)`."""
    if "wgmma" not in kernel.asm["ptx"]:
        return []
    code = disassemble(kernel)
    found = {
        *_undefined_uniform_registers(code),
        *_inconsistent_descriptors(code),
        *_overwritten_operands(code),
    }
    return [Hazard(what, i * INSTRUCTION_BYTES, str(code[i])) for i, what in sorted(found)]


def _descriptors(instruction: Instruction) -> int | None:
    """The first of a wgmma's four uniform registers: two for A's descriptor, and two for B's."""
    match = re.search(r"gdesc\[UR(\d+)\]", str(instruction))
    return int(match[1]) if match else None


def _register_operand(instruction: Instruction) -> set[int]:
    """The registers that hold a wgmma's A, if it is not in shared memory."""
    match = re.fullmatch(r"R(\d+)", instruction.operands[1])
    return set(range(int(match[1]), int(match[1]) + 4)) if match else set()


def _uniform_reads(instruction: Instruction) -> set[int]:
    if (first := _descriptors(instruction)) is not None:
        return set(range(first + 2 if _register_operand(instruction) else first, first + 4))
    sources = instruction.operands[instruction.result_position() + 1 if instruction.written("UR") else 0 :]
    return {int(number) for number in re.findall(r"UR(\d+)", " ".join(sources))}


def _undefined_uniform_registers(code: Code) -> Iterator[tuple[int, str]]:
    """ptxas 12.8 can build a descriptor from registers that no path has written."""
    maybe_written: dict[int, set[int]] = {0: set()}
    todo = [0]
    while todo:
        i = todo.pop()
        after = maybe_written[i] | code[i].written("UR")
        for j in successors(code, i):
            if j not in maybe_written or not after <= maybe_written[j]:
                maybe_written[j] = maybe_written.get(j, set()) | after
                todo.append(j)
    for i, written in maybe_written.items():
        if _uniform_reads(code[i]) - written:
            yield i, "undefined uniform register"


def _inconsistent_descriptors(code: Code) -> Iterator[tuple[int, str]]:
    """Along one chain of wgmma, the high word of B's descriptor must be one valid constant (Triton issue 11366)."""
    constants = _propagate_constants(code)
    last_product, last_high = None, None
    for i, instruction in enumerate(code):
        if i not in constants or (first := _descriptors(instruction)) is None:
            continue
        transposes = re.findall(r"\.tnsp\w", str(instruction))
        product = (
            instruction.opcode,
            instruction.operands[0],
            bool(_register_operand(instruction)),
            transposes,
        )
        high = constants[i].get(f"UR{first + 3}")
        if high not in _SWIZZLED_HIGH_WORDS or (product == last_product and high != last_high):
            yield i, "inconsistent matrix descriptor"
        last_product, last_high = None if "gsb0" in instruction.operands else product, high


def _propagate_constants(code: Code) -> dict[int, Constants]:
    """The registers that hold the same constant on every path to each instruction."""
    before: dict[int, Constants] = {0: {}}
    todo = [0]
    while todo:
        i = todo.pop()
        after = _constants_after(code[i], before[i])
        for j in successors(code, i):
            agreed = {name: value for name, value in before.get(j, after).items() if after.get(name) == value}
            if agreed != before.get(j):
                before[j] = agreed
                todo.append(j)
    return before


def _after_spill(instruction: Instruction, known: Constants) -> Constants:
    """Under pressure, ptxas keeps descriptors on the stack. Its words count as registers named by their offset."""
    stores = instruction.name == "STL"
    place, register = instruction.operands if stores else instruction.operands[::-1]
    offset = re.fullmatch(r"\[R1(?:\+(0x\w+))?\]", place)
    words = 4 if ".128" in instruction.opcode else 2 if ".64" in instruction.opcode else 1
    if stores and not offset:
        return {name: constant for name, constant in known.items() if not name.startswith("stack")}
    after, known = dict(known), known | {"RZ": 0}
    whole_words = offset and not instruction.guarded and not re.search(r"\.[US](8|16)", instruction.opcode)
    for word in range(words):
        slot = f"stack{int(offset[1] or '0', 16) // 4 + word}" if offset else ""
        own = register if register == "RZ" else f"R{int(register[1:]) + word}"
        source, target = (own, slot) if stores else (slot, own)
        after.pop(target, None)
        if whole_words and source in known:
            after[target] = known[source]
    return after


def _constants_after(instruction: Instruction, known: Constants) -> Constants:
    if instruction.name in ("STL", "LDL"):
        return _after_spill(instruction, known)
    written = [f"{bank}{number}" for bank in ("UR", "R") for number in sorted(instruction.written(bank))]
    if not written:
        return known

    def value(operand: str) -> int | None:
        if operand in ("RZ", "URZ"):
            return 0
        return int(operand, 16) if re.match("-?0x", operand) else known.get(operand)

    def high_word(operand: str) -> int | None:
        match = re.fullmatch(r"-?UR(\d+)", operand)
        return known.get(f"UR{int(match[1]) + 1}") if match else None

    # Nothing carries out of a descriptor's 14-bit address, so carries are taken as zero.
    opcode, operands, result = instruction.opcode, instruction.operands, None
    terms = [value(operand) for operand in operands[1:] if not re.match("!?U?P", operand)]
    if opcode in _MOVES:
        result = value(operands[-1])
    elif opcode in ("UIADD3.X", "IADD3.X") and None not in terms:
        result = sum(terms)
    elif opcode == "IMAD.X" and None not in terms:
        result = terms[0] * terms[1] + terms[2]
    elif opcode == "UIADD3.64" and operands[1].startswith("UR"):
        result = high_word(operands[1])
        if re.match(r"-?UR\d", operands[2]) and result is not None:
            other = high_word(operands[2])
            result = None if other is None else result + (~other if operands[2].startswith("-") else other)

    after = {name: constant for name, constant in known.items() if name not in written}
    if result is not None and not instruction.guarded:
        after[written[-1]] = result & _WORD
    return after


def _overwritten_operands(code: Code) -> Iterator[tuple[int, str]]:
    """A wgmma reads A's registers until it is awaited, so nothing may write them (Triton PR 11781)."""
    todo: list[tuple[int, tuple[frozenset[int], ...], frozenset[int]]] = [(0, (), frozenset())]
    seen = set()
    while todo and len(seen) < _MAX_STATES:
        if (state := todo.pop()) in seen:
            continue
        seen.add(state)
        i, committed, uncommitted = state
        instruction = code[i]
        if instruction.name == "HGMMA":
            uncommitted |= _register_operand(instruction)
            if "gsb0" in instruction.operands:
                committed, uncommitted = (*committed, uncommitted)[-8:], frozenset()
        elif instruction.opcode.startswith("WARPGROUP.DEPBAR"):
            left = int(instruction.operands[1], 16)
            committed = committed[-left:] if left else ()
        elif instruction.written("R") & uncommitted.union(*committed):
            yield i, "matrix operand overwritten in flight"
        todo += [(j, committed, uncommitted) for j in successors(code, i)]
