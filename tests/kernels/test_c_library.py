"""Builds the C library. Without a GPU its example runs on a mock driver, whose launches go to Triton's interpreter."""

import ctypes
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import triton

from tests.kernels.helpers import DEVICE, ROOT, run_python

pytestmark = pytest.mark.skipif(
    not (shutil.which("cmake") and shutil.which("cc")), reason="needs CMake and a C compiler"
)
HEADERS = Path(triton.__file__).parent / "backends/nvidia/include"

CONSUMER = f"""
cmake_minimum_required(VERSION 3.20)
project(consumer C)
find_package(allaprima 0.1 REQUIRED)
add_library(consumer SHARED "{ROOT}/c/example.c")
target_compile_definitions(consumer PRIVATE main=example)
target_include_directories(consumer PRIVATE "{HEADERS}")
target_link_libraries(consumer PRIVATE allaprima::allaprima m)
"""


class Shape(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int) for name in ("dtype", "batch", "height", "width", "channels")]


def run_command(*command):
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def build(source, directory, **options):
    options |= {"CMAKE_C_FLAGS": "-Wall -Wextra -Werror", "Python3_EXECUTABLE": sys.executable}
    run_command("cmake", "-S", source, "-B", directory, *(f"-D{name}={value}" for name, value in options.items()))
    run_command("cmake", "--build", directory)


def make_launch_handler():
    """A launch handler that reads the arguments as the compiled kernel would, and interprets the same source."""
    generate = runpy.run_path(str(ROOT / "c/generate.py"))
    variants = list(generate["iterate_variants"]("float32", 80))
    scalars = {"i32": ctypes.c_int32, "i64": ctypes.c_int64, "fp32": ctypes.c_float}

    @ctypes.CFUNCTYPE(None, ctypes.c_size_t, ctypes.c_uint, ctypes.POINTER(ctypes.c_void_p))
    def launch(module, programs, arguments):
        addresses, variant = iter(arguments), variants[module]

        def read(kind):
            if isinstance(kind, tuple):
                return tuple(map(read, kind))
            if not isinstance(kind, str):
                return kind
            kind, _, divisor = kind.partition(":")
            value = scalars.get(kind, ctypes.c_uint64).from_address(next(addresses)).value
            assert not divisor or value % int(divisor) == 0
            if kind in scalars:
                return value
            return torch.frombuffer((ctypes.c_float * 1).from_address(value), dtype=torch.float32)

        variant.kernel[(programs,)](*(read(variant.arguments[name]) for name in variant.kernel.arg_names))

    return launch


@pytest.mark.skipif(DEVICE == "cuda", reason="the real driver is tested instead")
@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_installed_package_runs_example_on_mock_driver(tmp_path):
    mock, library, prefix = tmp_path / "libmock_cuda.so", tmp_path / "build", tmp_path / "prefix"
    run_command("cc", "-shared", "-fPIC", f"-I{HEADERS}", ROOT / "tests/kernels/mock_cuda.c", "-o", mock)
    build(ROOT, library, CMAKE_CUDA_ARCHITECTURES="80-real", ALLAPRIMA_DTYPES="float32", ALLAPRIMA_LIBCUDA="")
    assert "Skipped" in run_command("ctest", "--test-dir", library) and not (library / "example").exists()
    build(ROOT, library, ALLAPRIMA_LIBCUDA=mock)
    assert "Skipped" in run_command("ctest", "--test-dir", library) and (library / "example").exists()

    run_command("cmake", "--install", library, "--prefix", prefix)
    (tmp_path / "CMakeLists.txt").write_text(CONSUMER)
    build(tmp_path, tmp_path / "consumer", CMAKE_PREFIX_PATH=prefix, ALLAPRIMA_LIBCUDA=mock)
    driver, program = ctypes.CDLL(mock), ctypes.CDLL(tmp_path / "consumer/libconsumer.so")
    launch = make_launch_handler()
    ctypes.c_void_p.in_dll(driver, "on_launch").value = ctypes.cast(launch, ctypes.c_void_p).value
    assert program.example() == 0
    assert ctypes.c_size_t.in_dll(driver, "modules").value == 0

    handle, pointer, number = ctypes.c_void_p(), ctypes.c_void_p(64), ctypes.c_float(1)
    program.allaprima_last_error.restype = ctypes.c_char_p
    assert program.allaprima_create(ctypes.byref(handle)) == 0
    for shape, x, status, message in [
        (Shape(0, 1, 4, 4, 12), pointer, 1, b"shape.channels"),
        (Shape(0, 1, 4, 4, 16), ctypes.c_void_p(68), 1, b"x must be"),
        (Shape(1, 1, 4, 4, 16), pointer, 801, b"dtype"),
    ]:
        assert (
            program.allaprima_adain(handle, None, shape, pointer, x, pointer, pointer, number, number, pointer)
            == status
        )
        assert message in program.allaprima_last_error()
    program.allaprima_destroy(handle)
    ctypes.c_int.in_dll(driver, "capability").value = 90
    assert program.allaprima_create(ctypes.byref(handle)) == 209 and not handle


def test_kernels_use_fused_multiply_add_when_triton_defaults_to_none():
    script = "from c.generate import *; print(compile_variant(next(iterate_variants('float32', 80)), 80).asm['ptx'])"
    assert "fma.rn.f32" in run_python("-c", script, env={"TRITON_DEFAULT_FP_FUSION": "0"})


@pytest.mark.slow
def test_every_dtype_and_architecture_builds(tmp_path):
    build(ROOT, tmp_path, CMAKE_CUDA_ARCHITECTURES="70;80;90", BUILD_SHARED_LIBS="ON")
    assert (tmp_path / "liballaprima.so").stat().st_size > 10**6


@pytest.mark.gpu
def test_example_on_gpu(tmp_path):
    build(
        ROOT,
        tmp_path,
        CMAKE_CUDA_ARCHITECTURES="{}{}".format(*torch.cuda.get_device_capability()),
        ALLAPRIMA_DTYPES="float32",
    )
    assert "Passed" in run_command("ctest", "--test-dir", tmp_path, "--output-on-failure")
