"""Precompilation builds the kernels that later launches request, and changes no result."""

from functools import partial

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from allaprima.kernels import autotune, dispatch, precompilation, precompile, self_check
from allaprima.kernels.launch import intercept_launches
from allaprima.kernels.self_check import CASES
from allaprima.kernels.specialization import activate_offline_driver, specialize_launch
from tests.kernels.helpers import run_python

TARGET = GPUTarget("cuda", 90, 32)


def record_launches(operators):
    """Return the (kernel, args, config) of each launch of the self-check, on CPU tensors and without running it."""
    launches = []
    dispatch.get_triton_unsupported_reason = lambda *_: ""
    with intercept_launches(lambda kernel, _, args, config: launches.append((kernel, args, config))):
        for case in (case for operator in operators for case in CASES[operator]):
            with autotune.force_candidate(case.candidate_indices[-1]):
                case.compute_results("triton", case.make_inputs(torch.device("cpu"), torch.bfloat16))
    return launches


def check_specializations():
    activate_offline_driver(TARGET)
    keys, keys_by_specialization = [], {}
    triton.knobs.runtime.jit_cache_hook = lambda key, fn, **_: keys.append((fn.name, key)) or True  # skips compiling
    for kernel, args, config in record_launches(CASES):
        kernel.run(*args, grid=None, warmup=True, **config)
        (specialization := specialize_launch(kernel, args, config)).compile()
        assert keys[-1] == keys[-2], keys[-2:]
        keys_by_specialization[specialization] = keys[-1]
    assert len(keys_by_specialization) == len(set(keys)) > 40


def check_compiler_process():
    precompilation.MIN_PARALLEL_COUNT = 2
    launches = record_launches(["max_pool2x2"])
    specializations, progress = [specialize_launch(*launch) for launch in launches], []
    broken = specializations[0]._replace(options=())
    compile_missing = partial(precompilation.compile_missing, [*specializations, broken], TARGET)
    assert len(compile_missing(lambda indices, total: progress.extend(indices) or progress[:total])) == 3
    assert sorted(progress) == [0, 1, 2] and compile_missing() == []

    activate_offline_driver(TARGET)
    cache_hits = []
    triton.knobs.compilation.listener = lambda cache_hit, **_: cache_hits.append(cache_hit)
    for kernel, args, config in launches:
        kernel.run(*args, grid=None, warmup=True, **config)
    assert cache_hits == [True, True]


@pytest.mark.parametrize("check", [check_specializations, check_compiler_process])
def test_launches_find_their_precompiled_kernels(check, tmp_path):
    code = f"from tests.kernels.test_precompilation import *; {check.__name__}()"
    run_python("-c", code, env={"TRITON_CACHE_DIR": str(tmp_path)})


def test_function_is_not_called_without_a_gpu():
    precompile(pytest.fail, "cpu")


@pytest.mark.gpu
def test_self_check_compiles_nothing_in_its_own_process(tmp_path):
    code = f"from tests.kernels.test_precompilation import *; {check_self_check.__name__}()"
    run_python("-c", code, env={"TRITON_CACHE_DIR": str(tmp_path)})


def check_self_check():
    cache_hits = []
    triton.knobs.compilation.listener = lambda cache_hit, **_: cache_hits.append(cache_hit)
    results = self_check("cuda", dtypes=[torch.float16], operators=["fused_conv2d", "contextual_loss", "FusedAdam"])
    assert {result.status for result in results} == {"passed"} and cache_hits and all(cache_hits)
