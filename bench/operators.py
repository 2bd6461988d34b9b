"""Helpers that benchmark one operator or module: eager against eager, and compiled against compiled."""

import pytest
import torch

from bench.harness import DEVICE, ON_GPU
from bench.machine import DTYPE

BATCH_SIZE = 8 if ON_GPU else 1

# "both" is the forward pass and the backward pass.
MODES = ["eager-forward", "eager-both", pytest.param("compiled-forward", marks=pytest.mark.slow), "compiled-both"]


def randn(*shape, dtype=DTYPE, channels_last=True):
    x = torch.randn(shape, device=DEVICE, dtype=dtype)
    return x.contiguous(memory_format=torch.channels_last) if channels_last and x.ndim == 4 else x


def create_calls(mode, functions, inputs):
    """Return, for each function or module, a call that returns its output and, in a backward mode, every gradient."""
    use_compile, use_backward = mode.startswith("compiled"), mode.endswith("both")
    inputs, grad_outputs = [x.requires_grad_(use_backward) for x in inputs], []

    def create_call(function):
        parameters = function.parameters() if isinstance(function, torch.nn.Module) else ()
        leaves = [*inputs, *(parameter for parameter in parameters if parameter.requires_grad)]
        function = torch.compile(function, dynamic=False) if use_compile else function

        def call():
            with torch.set_grad_enabled(use_backward):
                output = function(*inputs)
            if not use_backward:
                return output
            if not grad_outputs:
                grad_outputs.append(torch.randn_like(output))
            return [output, *torch.autograd.grad(output, leaves, grad_outputs)]

        return call

    return {name: create_call(function) for name, function in functions.items()}


def format_shape(shape):
    return "x".join(map(str, shape))
