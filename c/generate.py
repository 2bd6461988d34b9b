"""Compiles the forward kernels into a header of cubins and argument structures, for allaprima.c. CMake runs it.

Triton's own ahead-of-time tool is not used: its launchers end the process on an error, and hold one module for one
architecture and one context.
"""

import argparse
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from allaprima.kernels.attention.kernels import attention_forward, get_tile_config
from allaprima.kernels.norm import instance_kernels, spade_kernels

DTYPES = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}
NORM_BLOCK_C = 64
NORM_BLOCK_P = instance_kernels.TILE_NUMEL // NORM_BLOCK_C
C_TYPES = {"i32": "int32_t", "i64": "int64_t", "fp32": "float"}


class Variant(NamedTuple):
    """One compilation. A string in `arguments` is a run-time `type:divisor`; any other value is a constant."""

    family: str
    kernel: Any
    width: int  # channels and pixels, or tokens, in a tile
    tile: int
    arguments: dict[str, Any]


def iterate_variants(dtype: str, architecture: int) -> Iterator[Variant]:
    """Yield every kernel for one dtype, in increasing `width` within each family."""
    data, floats = f"*{DTYPES[dtype]}:16", "*fp32:16"
    # Each kernel takes those of these arguments that it has.
    norm: dict[str, Any] = {"Out": floats, "Partials": floats, "Stats": floats, "Counts": None, "C": "i32:8"}
    for name in ("x", "y", "gamma", "beta"):
        norm |= {name.title(): data, f"{name}_n": "i64:8", f"{name}_c": 1, f"{name}_p": "i32:8"}
    norm |= dict.fromkeys(("P", "W", "split_size", "partial_count", "per_sample"), "i32") | dict.fromkeys(
        ("offset", "eps", "slope"), "fp32"
    )
    norm |= dict.fromkeys(("FINAL", "REDUCE", "SILU"), False)
    norm |= {"ALIGN": 1, "FACTOR": 1, "UPSAMPLE": 1, "NORM": spade_kernels.PRECOMPUTED.value}

    def make_norm_variant(family: str, kernel: Any, width: int = NORM_BLOCK_C, **constants: int) -> Variant:
        tile = instance_kernels.TILE_NUMEL // width
        return Variant(
            family, kernel, width, tile, norm | {"BLOCK_C": width, "BLOCK_P": tile, "BLOCK_PARTIALS": tile} | constants
        )

    yield make_norm_variant("moments", instance_kernels.moments_kernel)
    yield make_norm_variant("merge", instance_kernels.merge_kernel, 8)
    yield make_norm_variant("instance", instance_kernels.instance_forward_kernel)
    yield make_norm_variant("spade", spade_kernels.spade_forward_kernel)
    for width in (64, 128, 256, 512, 1024):
        yield make_norm_variant(
            "positional", spade_kernels.spade_forward_kernel, width, NORM=spade_kernels.POSITIONAL.value
        )

    attention: dict[str, Any] = dict.fromkeys(("Q", "K", "V", "Out"), data)
    attention |= {f"{name}_strides": ("i64:8", "i32:8", "i32:8", "i32:8", 1) for name in ("q", "k", "v", "out")}
    attention |= {
        "geometry": (*["i32"] * 5, "i32:8", 0, 0),
        "scale": "fp32",
        "LSE": None,
        "Bias": None,
        "NEEDS_MASK": True,
        "USE_INT64": False,
    }
    for dim in (16, 32, 64, 128) if architecture >= 80 else ():  # before that, `tl.dot` has given wrong results
        config = get_tile_config(64, dim, 4 if dtype == "float32" else 2, architecture)
        yield Variant("attention", attention_forward, dim, config["BLOCK_M"], attention | config)


def flatten_arguments(variant: Variant) -> Iterator[tuple[tuple[int, ...], str, Any]]:
    """Yield each argument's index path, C name, and type or value, with tuples flattened."""
    for index, name in enumerate(variant.kernel.arg_names):
        value = variant.arguments[name]
        if isinstance(value, tuple):
            yield from (((index, i), f"{name}_{i}", item) for i, item in enumerate(value))
        else:
            yield (index,), name, value


def compile_variant(variant: Variant, architecture: int) -> Any:
    def get_type(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(get_type, value))
        return value.partition(":")[0] if isinstance(value, str) else "constexpr"

    signature = {name: get_type(variant.arguments[name]) for name in variant.kernel.arg_names}
    constants = {path: value for path, _, value in flatten_arguments(variant) if not isinstance(value, str)}
    divisors = {path: str(value).partition(":")[2] for path, _, value in flatten_arguments(variant)}
    hints = {path: [["tt.divisibility", int(divisor)]] for path, divisor in divisors.items() if divisor}
    options = {name: value for name, value in variant.arguments.items() if name.startswith("num_")}
    options["enable_fp_fusion"] = True  # as in `launch_kernel`
    source = ASTSource(variant.kernel, signature, constants, hints)
    compiled = triton.compile(source, target=GPUTarget("cuda", architecture, 32), options=options)
    if compiled.metadata.global_scratch_size or compiled.metadata.profile_scratch_size:
        raise RuntimeError(f"{compiled.name} needs scratch memory, which the library does not provide")
    return compiled


def generate_struct(variant: Variant) -> str:
    """Return a struct of the run-time arguments, and a macro that lists their addresses in the kernel's order."""
    fields = {name: value.partition(":")[0] for _, name, value in flatten_arguments(variant) if isinstance(value, str)}
    members = " ".join(f"{C_TYPES.get(dtype, 'const void *')} {name};" for name, dtype in fields.items())
    addresses = [f"&(a).{name}" for name in fields] + ["&(void *){0}"] * 2  # Triton's two scratch pointers
    macro = f"#define {variant.family.upper()}_ARGUMENTS(a) (void *[]){{{', '.join(addresses)}}}"
    return f"struct {variant.family} {{ {members} }};\n{macro}"


def generate_header(architectures: list[int], dtypes: list[str]) -> str:
    families = {variant.family: variant for variant in iterate_variants("float32", 80)}
    lines = [
        "/* Written by generate.py. */",
        f"enum {{ NORM_BLOCK_C = {NORM_BLOCK_C}, NORM_BLOCK_P = {NORM_BLOCK_P} }};",
        f"enum {{ TARGET_PROGRAM_COUNT = {instance_kernels.TARGET_PROGRAM_COUNT} }};",
        f"enum {{ MIN_TILES_PER_SPLIT = {instance_kernels.MIN_TILES_PER_SPLIT} }};",
        f"enum family {{ {', '.join(families).upper()} }};",
        *map(generate_struct, families.values()),
        "struct kernel { int architecture; enum family family; allaprima_dtype dtype;",
        "                int width, tile, threads, shared; const char *name; const unsigned char *cubin; };",
    ]
    rows: list[str] = []
    for architecture in architectures:
        for dtype in (dtype for dtype in dtypes if architecture >= 80 or dtype != "bfloat16"):
            for variant in iterate_variants(dtype, architecture):
                compiled, cubin = compile_variant(variant, architecture), f"CUBIN_{len(rows)}"
                escaped = "".join(f"\\x{byte:02x}" for byte in compiled.asm["cubin"])
                lines.append(f'static _Alignas(16) const unsigned char {cubin}[] = "{escaped}";')
                rows.append(
                    f"{{{architecture}, {variant.family.upper()}, ALLAPRIMA_{dtype.upper()}, "
                    f"{variant.width}, {variant.tile}, "
                    f'{32 * compiled.metadata.num_warps}, {compiled.metadata.shared}, "{compiled.name}", {cubin}}},'
                )
    return "\n".join([*lines, "static const struct kernel KERNELS[] = {", *rows, "};", ""])


def parse_architecture(text: str) -> int:
    """Parse an entry of CMAKE_CUDA_ARCHITECTURES."""
    match = re.fullmatch(r"(\d{2,3})a?(-real)?", text)
    if not match or int(match[1]) < 70:
        raise argparse.ArgumentTypeError(f"CMAKE_CUDA_ARCHITECTURES must list numbers from 70 up, not {text!r}")
    return int(match[1])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--architectures", type=parse_architecture, nargs="+", required=True)
    parser.add_argument("--dtypes", choices=DTYPES, nargs="+", required=True)
    flags = parser.parse_args()
    flags.out.write_text(generate_header(sorted(set(flags.architectures)), flags.dtypes))
