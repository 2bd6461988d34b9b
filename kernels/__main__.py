"""Print the versions, the device and each operator's backend, and check the Triton kernels against float64 PyTorch.

The exit status is 1 if a check fails, or if the machine has a GPU and every check was skipped.
"""

import argparse
import platform
import sys
from importlib.metadata import PackageNotFoundError, version

import torch

from .dispatch import get_compute_capability, which_backend
from .self_check import CASES, self_check


def _get_version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "not installed"


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m kernels", description=__doc__)
    parser.add_argument("--device", help="for example cuda:1 or cpu; by default the GPU, if there is one")
    name = parser.parse_args(argv).device or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:  # the type depends on which device is missing
        parser.error(f"cannot use the device {name!r}: {str(error).splitlines()[0]}")

    print(f"Python {platform.python_version()}")
    for package in ("allaprima", "torch", "triton", "xformers"):
        print(package, _get_version(package))
    hardware = platform.machine()
    if device.type == "cuda":
        hardware = f"{torch.cuda.get_device_name(device)}, sm_{get_compute_capability(device)}"
    print(f'device {device} ({hardware})\n\nBackends under backend="auto", before the self-check')
    for operator, (case, *_) in CASES.items():
        arguments = case.make_arguments(case.make_inputs(device, torch.float16))
        print(f"  {operator}: {which_backend(case.function, **arguments)}")

    print("\nSelf-check", flush=True)
    results = self_check(device)
    for result in results:
        print(f"  {result}")
    if all(result.status == "skipped" for result in results):
        print("No kernel was checked.")
        return int(torch.cuda.device_count() > 0)
    return int(any(result.failed for result in results))


if __name__ == "__main__":
    sys.exit(main())
