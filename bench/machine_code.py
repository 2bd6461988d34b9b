"""Counts the warp instructions that a launch executes, from its machine code and the trip counts of its loops."""

import math
import re
import subprocess
import tempfile
from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

import triton

from bench.trip_counts import SourceLine, count_trips

INSTRUCTION = re.compile(r"\s*/\*[0-9a-f]{4,}\*/\s+(?:@!?\w+\s+)?(.*?)\s*;")


class Loop(NamedTuple):
    """One iteration of a machine loop, without its inner loops. The counts are for one warp."""

    source: SourceLine
    instruction_count: int
    mac_count: int
    byte_count: int  # of global loads and stores


class MachineCode(NamedTuple):
    instruction_count: int  # outside all loops
    loops: list[Loop]
    register_count: int
    stack_bytes: int


def count_macs(instruction: str) -> int:
    if match := re.match(r"HGMMA\.64x(\d+)x(\d+)", instruction):
        return 16 * int(match[1]) * int(match[2])  # each of four warps computes 16 rows
    return 16 * 8 * int(match[1]) if (match := re.match(r"HMMA\.168(16|8)", instruction)) else 0


def count_bytes(instruction: str) -> int:
    opcode, *modifiers = instruction.split()[0].split(".")
    widths = [int(match[1]) for modifier in modifiers if (match := re.fullmatch(r"[US]?(8|16|64|128)", modifier))]
    return 32 * max(widths, default=32) // 8 if opcode in ("LDG", "LDGSTS", "STG") else 0


@cache
def read_machine_code(cubin: bytes) -> MachineCode:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        tools = triton.knobs.nvidia
        usage = subprocess.check_output([tools.cuobjdump.path, "-res-usage", file.name], text=True)
        listing = subprocess.check_output(
            [tools.nvdisasm.path, "-c", "-g", file.name], text=True, stderr=subprocess.DEVNULL
        )
    instructions: list[str] = []
    labels, spans, source = {}, {}, ("", 0)
    for line in listing.splitlines():
        if match := re.match(r'\s*//## File "(.*?)", line (\d+)', line):
            source = match[1], int(match[2])
        elif match := re.match(r"(\.L\w+):", line):
            labels[match[1]] = len(instructions)
        elif (match := INSTRUCTION.match(line)) and match[1] != "NOP":
            instructions.append(match[1])
            if (branch := re.match(r"BRA.*\((\.L\w+)\)", match[1])) and branch[1] in labels:
                spans[labels[branch[1]]] = len(instructions), source
    remaining, loops = dict(enumerate(instructions)), []
    for start, (end, source) in sorted(spans.items(), key=lambda item: item[1][0] - item[0]):
        body = [remaining.pop(index) for index in range(start, end) if index in remaining]
        loops.append(Loop(source, len(body), sum(map(count_macs, body)), sum(map(count_bytes, body))))
    return MachineCode(len(remaining), loops, *map(int, re.findall(r"REG:(\d+) STACK:(\d+)", usage)[0]))


def count_instructions(kernel: Any, grid: tuple[int, ...], arguments: Mapping[str, Any]) -> tuple[float, int]:
    """Return the warp instructions and the FLOPs of the loops' products, for a launch with these scalar `arguments`.

    A source loop costs its trips times the cheapest of its machine loops. One that the compiler unrolled covers as many
    trips as its products or memory accesses exceed the source loop's. All other code counts once for each warp.
    """
    code, warp_count = read_machine_code(kernel.asm["cubin"]), kernel.metadata.num_warps
    source_loops = count_trips(kernel.asm["ttir"], grid, arguments) if code.loops else {}
    costs, other_counts = defaultdict(list), Counter({None: code.instruction_count})
    for loop in code.loops:
        if (source_loop := source_loops.get(loop.source)) is None:
            other_counts[loop.source] += loop.instruction_count
            continue
        work = (loop.mac_count, source_loop.mac_count) if loop.mac_count else (loop.byte_count, source_loop.byte_count)
        unroll_factor = max(1, warp_count * work[0] // work[1]) if work[1] else 1
        costs[loop.source].append(loop.instruction_count / unroll_factor)
    loop_total = sum(source_loops[source].trip_count * min(values) for source, values in costs.items())
    flops = 2 * sum(loop.trip_count * loop.mac_count for loop in source_loops.values())
    return warp_count * (math.prod(grid) * other_counts.total() + loop_total), flops
