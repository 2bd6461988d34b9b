"""Compiles a function's kernels without a GPU: `python -m tests.kernels.compile_kernels FILE FUNCTION 80 90`.

Triton specializes on the real arguments, as it would at a launch. The last line printed lists each kernel's resources.
"""

import json
import re
import runpy
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction


def read_resource_usage(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return {"name": kernel.name, "registers": registers, "stack": stack, "shared": kernel.metadata.shared}


def main(path, name, *architectures):
    from allaprima.kernels import dispatch
    from allaprima.kernels.specialization import activate_offline_driver

    actual = {}
    launch = JITFunction.run

    def compile_only(self, *args, grid, warmup, **kwargs):
        kernel = launch(self, *args, grid=grid, warmup=True, **kwargs)
        if kernel.hash not in actual:
            dtype = next(str(x.dtype) for x in args if isinstance(x, torch.Tensor))
            settings = {key: str(value) for key, value in kwargs.items()}
            actual[kernel.hash] = (
                read_resource_usage(kernel) | {"architecture": architecture, "dtype": dtype} | settings
            )

    JITFunction.run = compile_only
    launches = runpy.run_path(path)[name]
    dispatch.get_triton_unsupported_reason = lambda *call: ""  # lets CPU tensors through
    for architecture in map(int, architectures):
        activate_offline_driver(GPUTarget("cuda", architecture, 32))
        dispatch.get_compute_capability = lambda device, architecture=architecture: architecture
        launches()
    print(json.dumps(list(actual.values())))


if __name__ == "__main__":
    main(*sys.argv[1:])
