"""Evaluates the scalar arithmetic of a kernel's Triton IR for every program, which gives its loops' trip counts."""

import math
import operator
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

type SourceLine = tuple[str, int]

OPERATIONS = {
    "addi": operator.add,
    "subi": operator.sub,
    "muli": operator.mul,
    "divsi": lambda a, b: (a - np.fmod(a, b)) // b,
    "remsi": np.fmod,
    "minsi": np.minimum,
    "maxsi": np.maximum,
    "andi": operator.and_,
    "ori": operator.or_,
    "extsi": np.int64,
    "extui": np.int64,
    "trunci": np.int64,
    "absi": np.abs,
    "select": np.where,
    **{f"cmpi {name}": getattr(operator, name[-2:]) for name in ("eq", "ne", "slt", "sle", "sgt", "sge")},
}
VALUE = r"%[\w.$#-]+"


@dataclass
class SourceLoop:
    trip_count: int = 0  # over all programs
    mac_count: int = 0  # this and `byte_count`: of one trip, without inner loops
    byte_count: int = 0


def count_trips(ttir: str, grid: tuple[int, ...], arguments: Mapping[str, Any]) -> dict[SourceLine, SourceLoop]:
    """Return the loops by source line. Raises `KeyError` if a bound depends on more than `arguments` and the grid."""
    grid = (*grid, 1, 1)[:3]
    program_ids = np.indices(grid, sparse=True)
    values: dict[str, Any] = {f"%{name}": value for name, value in arguments.items()}
    locations = dict(re.findall(r"^(#loc\d*) = loc\((.*)\)$", ttir, re.MULTILINE))
    # For each open region: how often each program enters it, and its loop if it is one.
    regions: list[tuple[Any, SourceLoop | None]] = [(np.ones(grid, np.int64), None)]
    loops: dict[SourceLine, SourceLoop] = {}
    for line in map(str.strip, ttir.splitlines()):
        counts = regions[-1][0]
        if line.startswith("}"):
            closed_counts, loop = regions.pop()
            if loop is not None:
                source = _resolve_location(line, locations)
                loop.trip_count += loops[source].trip_count if source in loops else 0
                loops[source] = loop
            if line.endswith("{"):  # an `else` branch
                regions.append((regions[-1][0] - closed_counts, None))
        elif match := re.search(rf"scf\.for ({VALUE}) = ({VALUE}) to ({VALUE}) step ({VALUE})", line):
            start, end, step = (values[name] for name in match.groups()[1:])
            values[match[1]], counts = start, counts * np.maximum(-((start - end) // step), 0)
            regions.append((counts, SourceLoop(int(counts.sum()))))
        elif line.endswith("{"):
            match = re.search(rf"scf\.if ({VALUE})", line)
            regions.append((counts * values.get(match[1], True) if match else counts, None))
        elif match := re.match(rf"({VALUE}) = tt\.get_(program_id|num_programs) ([xyz])", line):
            values[match[1]] = (program_ids if match[2] == "program_id" else grid)["xyz".index(match[3])]
        elif match := re.match(rf"({VALUE}) = arith\.constant (-?\d+) : i", line):
            values[match[1]] = int(match[2])
        elif match := re.match(rf"({VALUE}) = (?:arith|math)\.(cmpi \w+|\w+)([^:]*)", line):
            with suppress(KeyError):  # an operand is a tensor, or depends on memory
                values[match[1]] = OPERATIONS[match[2]](*(values[name] for name in re.findall(VALUE, match[3])))
        elif loop := next((loop for _, loop in reversed(regions) if loop), None):
            _add_work(loop, line)
    return loops


def _add_work(loop: SourceLoop, line: str) -> None:
    if match := re.search(r"tt\.dot .*: tensor<(\d+)x(\d+)x\w+> \* tensor<\d+x(\d+)x", line):
        loop.mac_count += math.prod(map(int, match.groups()))
    elif match := re.search(r"tt\.(?:load|store) .*: tensor<([\dx]+)x!tt\.ptr<[a-z]+(\d+)", line):
        loop.byte_count += math.prod(map(int, match[1].split("x"))) * int(match[2]) // 8


def _resolve_location(text: str, locations: Mapping[str, str]) -> SourceLine:
    """Follow the first reference of each location, which is the callee in a call site."""
    while not (match := re.match(r'"(.*?)":(\d+)', text)):
        text = locations[re.findall(r"#loc\d*", text)[0]]
    return match[1], int(match[2])
