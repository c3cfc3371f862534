"""Reads a compiled kernel's machine code (SASS), and counts the instructions of its main loop."""

import heapq
import os
import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import triton
from triton.compiler import CompiledKernel

INSTRUCTION_BYTES = 16
_LINE = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(@!?U?P\w+\s+)?([\w.]+)([^;]*);")
_WRITES_NOTHING = {"STS", "STG", "STL", "STSM", "RED", "REDG", "LDGSTS", "BRA", "BAR"}


class Instruction(NamedTuple):
    guarded: bool
    opcode: str  # "IMAD.MOV.U32"
    operands: list[str]

    def __str__(self) -> str:
        return f"{self.opcode} {', '.join(self.operands)}"

    @property
    def name(self) -> str:
        return self.opcode.split(".")[0]

    def result_position(self) -> int:
        """Some instructions name a predicate result before their register result."""
        may_have_two = self.opcode.startswith(("SHFL", "ATOMG", "LOP3", "ULOP3", "R2UR"))
        return int(may_have_two and bool(re.match("U?P", self.operands[0])))

    def written(self, bank: str) -> set[int]:
        """The numbers of the registers it writes, in the bank "R" or "UR"."""
        first = re.fullmatch(bank + r"(\d+)", self.operands[self.result_position()])
        if not first or self.name in _WRITES_NOTHING:
            return set()
        opcode, count = self.opcode, 1
        if self.name == "LDSM" and opcode.endswith((".2", ".4")):
            count = int(opcode[-1])
        elif ".128" in opcode:
            count = 4
        elif ".64" in opcode or "WIDE" in opcode or (self.name == "CS2R" and ".32" not in opcode):
            count = 2
        return set(range(int(first[1]), int(first[1]) + count))


Code = list[Instruction]


class MainLoop(NamedTuple):
    """Counts are of one warp's instructions in one iteration, by name ("FFMA", "MUFU")."""

    instructions: Counter[str]  # on the shortest way round
    length: int  # with every branch
    inner_loops: list[Counter[str]]
    registers: int  # of a thread, for the whole kernel
    stack_bytes: int  # likewise; spills go here


def main_loop(kernel: CompiledKernel) -> MainLoop | None:
    """The longest loop with a matrix product in it, or else the longest of all, or None if there is no loop."""
    listing = _listing(kernel)
    code = parse(listing)
    loops = [
        range(start, end + 1) for end in range(len(code)) for start in successors(code, end) if start < end
    ]
    if not loops:
        return None
    main = max(loops, key=lambda loop: (any("MMA" in code[i].name for i in loop), len(loop)))

    def count(positions: Iterable[int]) -> Counter[str]:
        return Counter(code[i].name for i in positions)

    inner = [count(loop) for loop in loops if main.start < loop.start and loop.stop < main.stop]
    registers, stack = re.findall(r"REG:(\d+) STACK:(\d+)", listing)[0]
    return MainLoop(count(_shortest_way(code, main)), len(main), inner, int(registers), int(stack))


def disassemble(kernel: CompiledKernel) -> Code:
    return parse(_listing(kernel))


def successors(code: Code, i: int) -> list[int]:
    instruction = code[i]
    following = [i + 1] if i + 1 < len(code) else []
    if instruction.name == "RET" or (instruction.name == "EXIT" and not instruction.guarded):
        return []
    if instruction.name == "BRA":
        target = int(re.findall("0x[0-9a-f]+", instruction.operands[-1])[-1], 16) // INSTRUCTION_BYTES
        return [target, *following] if instruction.guarded or len(instruction.operands) > 1 else [target]
    return following


def _listing(kernel: CompiledKernel) -> str:
    cubin = kernel.asm["cubin"]
    if not cubin.startswith(b"\x7fELF"):
        raise ValueError(
            f"{kernel.name} has no machine code: compile it after gpu_sim.install(assemble=True)"
        )
    tools = triton.knobs.nvidia
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        environment = os.environ | {"NVDISASM_PATH": os.path.dirname(tools.nvdisasm.path)}
        return subprocess.check_output(
            [tools.cuobjdump.path, "-sass", "-res-usage", file.name], env=environment, text=True
        )


def parse(listing: str) -> Code:
    return [
        Instruction(
            bool(guard), opcode, [operand.strip().replace(".reuse", "") for operand in operands.split(",")]
        )
        for guard, opcode, operands in _LINE.findall(listing)
    ]


def _shortest_way(code: Code, loop: range) -> tuple[int, ...]:
    queue, seen = [(0, loop.start, ())], set()
    path: tuple[int, ...] = ()
    while queue:
        steps, i, before = heapq.heappop(queue)
        if i in seen:
            continue
        seen.add(i)
        path = (*before, i)
        if i == loop[-1]:
            break
        for j in successors(code, i):
            if i < j < loop.stop:
                heapq.heappush(queue, (steps + 1, j, path))
    return path
