"""Compares the tuned baseline with variants that change one option, to check that it is the fastest configuration."""

from dataclasses import replace

import pytest

from allaprima.engine.runtime.device import Runtime
from bench.harness import DEVICE, ON_GPU
from bench.machine import DTYPE
from bench.steps import STEP_BUILDERS, get_tuned_config

EAGER_VARIANTS = {
    "tuned": {},
    "no-rewrites": {"rewrites": False},
    "other-layout": {"channels_last": not get_tuned_config(Runtime(DEVICE, DTYPE)).channels_last},
    "unfused-adam": {"fused_adam": False},
    "no-freezing": {"freeze_networks": False},
    "native-r1": {"transposed_r1": False},
}
COMPILED_VARIANTS = EAGER_VARIANTS | {"eager": {"compile": None}}
if ON_GPU:
    COMPILED_VARIANTS |= {"no-graphs": {"cuda_graph": False}, "autotuned": {"compile": "max-autotune-no-cudagraphs"}}


def build_variant_steps(model, width, use_compile, changes):
    tuned_config = get_tuned_config(Runtime(DEVICE, DTYPE, use_compile))
    configs = {name: replace(tuned_config, **change) for name, change in changes.items()}
    steps = STEP_BUILDERS[model](256, width, 1, Runtime(DEVICE, DTYPE), configs)
    return {name: steps[name] for name in configs}


@pytest.mark.slow
@pytest.mark.parametrize("contender", EAGER_VARIANTS)
@pytest.mark.parametrize("model", STEP_BUILDERS)
def test_eager_options(run_benchmark, model, contender):
    run_benchmark(
        f"switches-{model}-256-quarter-eager",
        contender,
        lambda: build_variant_steps(model, 1 / 4, False, EAGER_VARIANTS),
        images=1,
    )


@pytest.mark.slow
@pytest.mark.parametrize("contender", COMPILED_VARIANTS)
@pytest.mark.parametrize("model", STEP_BUILDERS)
def test_compiled_options(run_benchmark, model, contender):
    run_benchmark(
        f"switches-{model}-256", contender, lambda: build_variant_steps(model, 1, True, COMPILED_VARIANTS), images=1
    )
