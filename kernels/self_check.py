"""Compares each operator's Triton kernels with its PyTorch path in float64, on a given device."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from typing import Any, Literal

import torch
from torch import Tensor

from .autotune import force_candidate
from .dispatch import BackendUnavailableError, disabled_kernels, get_compute_capability, which_backend
from .precompilation import precompile


@dataclass(frozen=True)
class SelfCheckCase:
    """One call of a public `function`: the `shapes` of its random tensors by parameter name, and its other `options`.

    `initialize` may modify the random tensors in place. `pack_arguments` converts them to keyword arguments, for a
    function that takes nested tensors. Both receive the tensors as keyword arguments. `operator` is the name under
    which the function selects its backend for this call, if that is not the function's name.

    The call runs with each of the autotuner's `candidate_indices`. `dtype` replaces the dtypes under test. Gradients
    are compared if `is_differentiable`.
    """

    function: Callable[..., Any]
    shapes: Mapping[str, tuple[int, ...]]
    options: dict[str, Any] = field(default_factory=dict)
    channels_last: bool = False
    initialize: Callable[..., object] = dict
    pack_arguments: Callable[..., dict[str, Any]] = dict
    operator: str = ""
    candidate_indices: tuple[int, ...] = (0,)
    dtype: torch.dtype | None = None
    is_differentiable: bool = True

    def make_inputs(self, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
        generator = torch.Generator().manual_seed(0)  # a private generator leaves the global RNG state unchanged
        tensors = {name: torch.randn(shape, generator=generator, device="cpu") for name, shape in self.shapes.items()}
        self.initialize(**tensors)
        memory_format = torch.channels_last if self.channels_last else torch.contiguous_format
        inputs = [x.to(device, self.dtype or dtype) for x in tensors.values()]
        return [x.contiguous(memory_format=memory_format) if x.ndim == 4 else x for x in inputs]

    def make_arguments(self, inputs: Sequence[Tensor]) -> dict[str, Any]:
        return self.pack_arguments(**dict(zip(self.shapes, inputs, strict=True))) | self.options

    def run(self, backend: str, *inputs: Tensor) -> Tensor:
        return _flatten_output(self.function(**self.make_arguments(inputs), backend=backend))

    def compute_results(self, backend: str, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Return the output and, if `is_differentiable`, each input's gradient."""
        function = partial(self.run, backend)
        return compute_output_and_gradients(function, inputs) if self.is_differentiable else [function(*inputs)]


CASES: dict[str, list[SelfCheckCase]] = {}


def register_cases(*cases: SelfCheckCase) -> None:
    """Add `cases` to the self-check. Together, an operator's cases must launch each of its kernels."""
    for case in cases:
        CASES.setdefault(case.operator or case.function.__name__, []).append(case)


@dataclass(frozen=True)
class SelfCheckResult:
    """The result of the self-check for one operator."""

    operator: str
    status: Literal["passed", "failed", "skipped"]
    detail: str

    @property
    def failed(self) -> bool:
        return self.status == "failed"

    def __str__(self) -> str:
        consequence = "; using the PyTorch formula instead" if self.failed else ""
        return f"{self.operator}: {self.status} ({self.detail}){consequence}"


def _flatten_output(output: Any) -> Tensor:
    if isinstance(output, Tensor):
        return output
    return torch.cat([_flatten_output(item).flatten() for item in output if item is not None])


def compute_output_and_gradients(function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    """Return the output and each input's gradient, for a fixed output gradient that is exact in every dtype."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    output = function(*leaves)
    grad_output = torch.randn(output.shape, generator=torch.Generator().manual_seed(1), device="cpu")
    grad_output = (grad_output * 16).round() / 16
    return [output.detach(), *torch.autograd.grad(output, leaves, grad_output.to(output))]


def compute_error_and_tolerance(
    actual: Tensor, eager: Tensor, expected: Tensor, dtype: torch.dtype
) -> tuple[float, float]:
    """Return the L2 error of `actual` against float64, and its tolerance: 4× the error of `eager`, plus rounding."""
    rounding_count = 16 if dtype in (torch.float32, torch.float64) else 2  # another summation order; one 16-bit store
    floor = rounding_count * torch.finfo(dtype).eps * expected.norm()
    return (actual.double() - expected).norm().item(), (4 * (eager.double() - expected).norm() + floor).item()


def _find_failure(case: SelfCheckCase, inputs: list[Tensor]) -> str:
    """Return a description of how the kernels fail on `case`, or an empty string if they pass."""
    dtype = inputs[0].dtype
    expected = case.compute_results("torch", [x.double() for x in inputs])
    eager = case.compute_results("torch", inputs)
    labels = ["the output", *(f"the gradient of {name}" for name in case.shapes)][: len(expected)]
    for index in case.candidate_indices:
        try:
            with force_candidate(index):
                actual = case.compute_results("triton", inputs)
        except Exception as exception:  # Triton's compiler, ptxas, the C compiler and the driver share no base class
            last_line = str(exception).strip().rpartition("\n")[2]
            return f"{type(exception).__name__} in {dtype}: {last_line}"
        for label, tensors in zip(labels, zip(actual, eager, expected, strict=True), strict=True):
            error, tolerance = compute_error_and_tolerance(*tensors, dtype)
            if not error <= tolerance:
                return f"{label} has an error of {error:.1e} in {dtype}; the tolerance is {tolerance:.1e}"
    return ""


def _check_operator(operator: str, device: torch.device, dtypes: Sequence[torch.dtype]) -> SelfCheckResult:
    call_count, skip_reason = 0, "dtypes is empty"
    for case in CASES[operator]:
        for dtype in dict.fromkeys(case.dtype or dtype for dtype in dtypes):
            inputs = case.make_inputs(device, dtype)
            try:
                which_backend(case.function, **case.make_arguments(inputs), backend="triton")
            except BackendUnavailableError as error:
                skip_reason = error.reason
                continue
            if failure := _find_failure(case, inputs):
                disabled_kernels[operator, str(device)] = f"the self-check failed: {failure}"
                return SelfCheckResult(operator, "failed", failure)
            call_count += len(case.candidate_indices)
    if not call_count:
        return SelfCheckResult(operator, "skipped", skip_reason)
    return SelfCheckResult(operator, "passed", f"{call_count} calls match float64")


def _run_cases(operators: Sequence[str], device: torch.device, dtypes: Sequence[torch.dtype]) -> None:
    for case, dtype in product([case for operator in operators for case in CASES[operator]], dtypes):
        for index in case.candidate_indices:
            with suppress(Exception), force_candidate(index):  # `_check_operator` reports it
                case.compute_results("triton", case.make_inputs(device, dtype))


def self_check(
    device: torch.device | str,
    *,
    dtypes: Sequence[torch.dtype] | None = None,
    operators: Collection[str] | None = None,
) -> list[SelfCheckResult]:
    """Compare the Triton kernels with float64 PyTorch on `device`, and return a printable result for each operator.

    If an operator's kernels fail to compile or give wrong outputs or gradients, `backend="auto"` selects PyTorch for
    it on that device from then on. `dtypes` defaults to float32 and the device's usual 16-bit dtype, and `operators`
    to all operators that have kernels. Restricting either saves compilation time.
    """
    device = torch.empty(0, device=device).device  # "cuda" becomes "cuda:0", as tensors report it
    if unknown := set(operators or ()) - set(CASES):
        raise ValueError(f"self_check: operators must be among {list(CASES)}, not {sorted(unknown)}")
    if dtypes is None:
        has_bfloat16 = device.type == "cuda" and get_compute_capability(device) >= 80
        dtypes = (torch.float32, torch.bfloat16 if has_bfloat16 else torch.float16)
    names = [name for name in CASES if operators is None or name in operators]
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
        precompile(partial(_run_cases, names, device, dtypes), device)
        return [_check_operator(name, device, dtypes) for name in names]
