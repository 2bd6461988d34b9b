"""Backend selection: whether a call runs an operator's Triton kernels or its PyTorch path.

Public functions select a backend before they enter a registered operator, in code that `torch.compile` traces.
"""

import inspect
import os
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

TRITON_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


class BackendChoice(NamedTuple):
    """A backend and the reason why it was selected."""

    backend: str
    reason: str

    def __str__(self) -> str:
        return f"{self.backend} ({self.reason})"


class BackendUnavailableError(RuntimeError):
    """The explicitly requested `backend` cannot run the call."""

    def __init__(self, operator: str, backend: str, reason: str) -> None:
        super().__init__(operator, backend, reason)
        self.reason = reason

    def __str__(self) -> str:
        return "{}: backend={!r} cannot run: {}".format(*self.args)


# Maps (operator name, device) to the self-check failure that disabled the operator's kernels on that device.
disabled_kernels: dict[tuple[str, str], str] = {}
_selectors: dict[Callable[..., Any], Callable[..., BackendChoice]] = {}


def assume_constant_result[F: Callable[..., Any]](function: F) -> F:
    """Equivalent to `torch.compiler.assume_constant_result`, which would import TorchDynamo with this package."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


@cache
def _query_compute_capability(index: int) -> int:
    major, minor = torch.cuda.get_device_capability(index)
    return 10 * major + minor


def get_compute_capability(device: torch.device) -> int:
    """Return 80 for sm_80, and so on. Other devices, which run Triton's interpreter, count as sm_80."""
    if device.type != "cuda":
        return 80
    return _query_compute_capability(torch.cuda.current_device() if device.index is None else device.index)


def is_interpreter_enabled() -> bool:
    return os.environ.get("TRITON_INTERPRET", "0").lower() in ("1", "true", "on", "yes", "y")


def is_forward_mode_enabled() -> bool:
    """Return whether the call is inside `forward_ad.dual_level` or `torch.func.jvp`. PyTorch has no public query."""
    return forward_ad._current_level >= 0


def is_transformed() -> bool:
    """Return whether TorchScript's tracer, torch.func or forward-mode AD runs this call."""
    return torch.jit.is_tracing() or torch._C._are_functorch_transforms_active() or is_forward_mode_enabled()


def get_autocast_dtype(x: Tensor) -> torch.dtype:
    """Return the dtype in which a matrix product would read `x`: the autocast dtype if it applies, else `x.dtype`."""
    device_type = x.device.type
    if device_type != "meta" and x.dtype != torch.float64 and torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    return x.dtype


@assume_constant_result
def get_triton_unsupported_reason(device: torch.device, dtype: torch.dtype, uses_dot: bool, automatic: bool) -> str:
    """Return why Triton cannot run on tensors of this `device` and `dtype`, or an empty string if it can."""
    if device.type != "cuda" and (automatic or device.type not in ("cpu", "meta")):
        return f"the tensors are on {device.type}, not on a CUDA device"
    if find_spec("triton") is None:
        return "Triton is not installed"
    if dtype not in TRITON_DTYPES:
        return f"the Triton kernels support float32, float16 and bfloat16, not {dtype}"
    if is_interpreter_enabled():
        if automatic:
            return "TRITON_INTERPRET is set, and the interpreter is only for tests"
        return "the interpreter's bfloat16 matrix products are wrong" if uses_dot and dtype == torch.bfloat16 else ""
    if device.type == "cpu":
        return "the tensors are on cpu, not on a CUDA device, and TRITON_INTERPRET=1 is not set"
    capability, required = get_compute_capability(device), 80 if dtype == torch.bfloat16 else 70
    if capability < required:
        return f"Triton requires sm_{required} for {dtype}, and the device is sm_{capability}"
    if uses_dot and automatic and capability < 80:
        return f"Triton's matrix products use no tensor cores on sm_{capability} and have given wrong results"
    return ""


def select_backend(
    operator: str,
    backend: str,
    device: torch.device,
    dtype: torch.dtype,
    *,
    uses_dot: bool = False,
    unsupported_reason: str = "",
    extra_backends: dict[str, str] | None = None,
) -> BackendChoice:
    """Resolve `backend` for one call of the public function named `operator`, whose kernels would read `dtype`.

    `uses_dot` marks kernels that call `tl.dot`. `unsupported_reason`, if not empty, is the operator's own reason why
    its kernels cannot run this call. `extra_backends` maps backends that run only on request to their own such reasons.
    """
    reasons = {"torch": "", **(extra_backends or {})}
    if backend in ("auto", "triton"):
        reason = get_triton_unsupported_reason(device, dtype, uses_dot, backend == "auto") or unsupported_reason
        reason = reason or ("the kernels have no forward-mode derivatives" if is_forward_mode_enabled() else "")
    elif backend in reasons:
        reason = reasons[backend]
    else:
        raise ValueError(f"{operator}: backend must be one of {['auto', 'triton', *reasons]}, not {backend!r}")
    if backend == "auto":
        reason = reason or disabled_kernels.get((operator, str(device)), "")
        return BackendChoice("torch" if reason else "triton", reason or "the kernels support this device and call")
    if reason:
        raise BackendUnavailableError(operator, backend, reason)
    return BackendChoice(backend, "requested")


def register_selector[F: Callable[..., Any]](selector: Callable[..., BackendChoice]) -> Callable[[F], F]:
    """Decorate a public function with the `selector` that it calls to validate its arguments and select a backend.

    `which_backend` passes `selector` those of the function's arguments that its own signature names.
    """

    def register(function: F) -> F:
        _selectors[function] = selector
        return function

    return register


def which_backend(function: Callable[..., Any], *args: Any, backend: str = "auto", **kwargs: Any) -> BackendChoice:
    """Return the backend that `function(*args, backend=backend, **kwargs)` would use, and why, without computing it.

    Raises the errors that the call would raise for invalid arguments or for a requested backend that cannot run.
    """
    signature = inspect.signature(function)
    if "backend" not in signature.parameters:
        return BackendChoice("torch", "its only backend")
    if function not in _selectors:
        raise TypeError(f"which_backend: function must be one of this package's operators, not {function!r}")
    bound, selector = signature.bind(*args, backend=backend, **kwargs), _selectors[function]
    bound.apply_defaults()
    return selector(**{name: bound.arguments[name] for name in inspect.signature(selector).parameters})
