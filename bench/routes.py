"""Print the routes of one convolution's forward and backward passes: their times on a GPU, or else their bounds."""

import argparse
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch
from tabulate import tabulate

from allaprima.kernels import autotune, fused_conv2d
from bench import bounds
from bench.harness import DEVICE, ON_GPU
from bench.machine_code import read_machine_code


def create_pass(options: argparse.Namespace) -> Callable[[], None]:
    def create_tensor(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        memory_format = torch.channels_last if len(shape) == 4 else torch.contiguous_format
        return torch.randn(shape, dtype=dtype, device=DEVICE).contiguous(memory_format=memory_format).requires_grad_()

    def run_pass() -> None:
        x = create_tensor(options.batch, options.in_channels, options.size, options.size, dtype=torch.bfloat16)
        weight = create_tensor(options.out_channels, options.in_channels, options.kernel, options.kernel)
        arguments: dict[str, Any] = {name: getattr(options, name) for name in ("resample", "padding_mode", "norm")}
        arguments |= {
            "negative_slope": 0.2 if options.in_channels > 3 else None,
            "return_statistics": bool(options.norm),
        }
        if options.norm:
            arguments |= {name: create_tensor(options.batch, options.in_channels) for name in ("scale", "shift")}
        else:
            arguments["bias"] = create_tensor(options.out_channels)
        if options.residual:
            size = int(options.size * {None: 1, "down": 0.5, "up": 2}[options.resample])
            arguments["residual"] = create_tensor(options.batch, options.out_channels, size, size, dtype=x.dtype)
        result = fused_conv2d(x, weight, **arguments, return_skip=True)
        torch.autograd.backward(result[::2], [torch.randn_like(output) for output in result[::2]])

    return run_pass


def time_routes(run_pass: Callable[[], None]) -> list[tuple[Any, ...]]:
    rows = []

    def time_candidates(name: str, key: Any, candidates: Sequence[Any], run: Any, *_: Any, **__: Any) -> Any:
        durations = autotune.time_candidates(candidates, run) or []
        rows.extend((name, repr(route), duration) for route, duration in zip(candidates, durations, strict=True))
        return candidates[0]

    torch.backends.cudnn.benchmark = True
    with mock.patch.object(autotune, "select_config", time_candidates):
        run_pass()
    return rows


def bound_routes(run_pass: Callable[[], None], architecture: int) -> list[tuple[Any, ...]]:
    """Also list the floor, and the resources of each route's kernel with the most registers."""
    rows = []
    for call in bounds.record_calls(run_pass, architecture):
        for selection in (item for item in call.work if isinstance(item, bounds.Selection)):
            for route, work in selection.candidates.items():
                kernels = [x.specialization.compile() for x in bounds.iterate_launches(work) if x.specialization]
                usages = [(*read_machine_code(x.asm["cubin"])[2:], x.metadata.shared) for x in kernels]
                seconds = bounds.bound_work(work, architecture)[0], bounds.bound_launch(call.floor, architecture)
                rows.append((call.name, route, *(1e6 * x for x in seconds), *max(usages, default=())))
    return rows


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m bench.routes", description=__doc__)
    add = parser.add_argument
    for name in ("in_channels", "out_channels", "size"):
        add(name, type=int)
    add("--batch", type=int, default=8, help="(default: 8)")
    add("--kernel", type=int, default=3, help="(default: 3)")
    add("--resample", choices=["down", "up"])
    add("--padding-mode", choices=["zeros", "reflect"], default="zeros")
    add("--norm", choices=["instance", "adain"], help="with scale, shift and statistics; without it, a bias")
    add("--residual", action="store_true")
    add("--architecture", type=int, choices=bounds.DEVICES, default=90, help="of the bounds (default: 90)")
    options = parser.parse_args(arguments)
    if ON_GPU:
        print(tabulate(time_routes(create_pass(options)), ["operator", "route", "µs"], floatfmt=".0f"))
    else:
        headers = ["operator", "route", "bound µs", "floor µs", "registers", "spilled bytes", "shared bytes"]
        print(tabulate(bound_routes(create_pass(options), options.architecture), headers, floatfmt=".0f"))


if __name__ == "__main__":
    main()
