"""`window_attention`: argument validation and backend selection."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..dispatch import BackendChoice, assume_constant_result, get_autocast_dtype, register_selector, select_backend
from ..self_check import SelfCheckCase, register_cases
from ..validation import check_floating_point, check_tensor
from . import fallback, ops

BIASED_OPERATOR = "biased_window_attention"  # self-checked separately, so that other callers do not compile its kernels
MAX_HEAD_DIM = 128
MAX_BIASED_TOKENS = 2**15  # offsets within one head's bias are 32-bit


def _select_backend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    window: int | Sequence[int] | None,
    bias: Tensor | None,
    shift: int | Sequence[int],
    backend: str,
) -> BackendChoice:
    operator = "window_attention"
    check_floating_point(operator, "q", q)
    if q.ndim != 5 or min(q.shape[1:]) == 0:
        raise ValueError(f"{operator}: q must be (N, H, W, heads, dim), where only N may be 0, not {tuple(q.shape)}")
    dtype = get_autocast_dtype(q)
    for name, x in (("k", k), ("v", v)):
        check_tensor(operator, name, x, q.shape, q)
        if get_autocast_dtype(x) != dtype:
            raise TypeError(f"{operator}: {name} must have q's dtype {q.dtype}, not {x.dtype}")
    h, w = _parse_window(window, q.shape[1], q.shape[2])
    is_shifted = any(_parse_shift(shift, h, w))
    reason = f"the kernels support heads of up to {MAX_HEAD_DIM} channels" if q.shape[-1] > MAX_HEAD_DIM else ""
    if bias is not None:
        check_tensor(operator, "bias", bias, (q.shape[3], h * w, h * w), q)
        if h * w > MAX_BIASED_TOKENS:
            reason = f"the kernels support a bias for windows of up to {MAX_BIASED_TOKENS} tokens"
    extra = {"xformers": _get_xformers_unsupported_reason(q) if backend == "xformers" else ""}
    if bias is not None or is_shifted:
        operator = BIASED_OPERATOR
        extra["xformers"] = "this backend supports neither bias nor shift"
    return select_backend(
        operator, backend, q.device, dtype, uses_dot=True, unsupported_reason=reason, extra_backends=extra
    )


@register_selector(_select_backend)
def window_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    window: int | Sequence[int] | None = None,
    *,
    bias: Tensor | None = None,
    shift: int | Sequence[int] = 0,
    backend: str = "auto",
) -> Tensor:
    """Return softmax(q kᵀ / √dim + bias) v among the tokens of each window, for each head.

    `q`, `k` and `v` are (N, H, W, heads, dim) with any strides, so slices of one projection need no copy. `window` is
    (h, w), or one number for a square, and must divide (H, W); `None` is the whole grid. The result is contiguous and
    has the inputs' shape and dtype, or autocast's dtype.

    `bias` is (heads, h × w, h × w), of any floating-point dtype, and is shared by all windows. `shift`, a pair or one
    number smaller than the window, moves the windows down and to the right as in Swin: they wrap around the grid, and
    −100 is added to the logits of tokens from opposite edges. Second derivatives require a `bias` or a `shift`.

    `backend` is "auto", "triton", "torch" (`scaled_dot_product_attention`) or "xformers".
    """
    backend = _select_backend(q, k, v, window, bias, shift, backend).backend
    h, w = _parse_window(window, q.shape[1], q.shape[2])
    shift = _parse_shift(shift, h, w)
    q, k, v = (x.to(get_autocast_dtype(x)) for x in (q, k, v))
    if bias is not None or any(shift):
        if backend == "triton":
            return ops.biased_window_attention(q, k, v, bias, *shift, h, w)[0]
        return fallback.biased_window_attention(q, k, v, (h, w), bias, shift)
    if backend == "triton":
        return ops.window_attention(q, k, v, h, w)[0]
    return fallback.window_attention(q, k, v, (h, w), backend)


def _parse_window(window: int | Sequence[int] | None, height: int, width: int) -> tuple[int, int]:
    if window is None:
        return height, width
    sizes = window if isinstance(window, Sequence) else (window, window)
    if len(sizes) != 2 or not all(isinstance(size, int | torch.SymInt) and size > 0 for size in sizes):
        raise ValueError(f"window_attention: window must be None, a positive integer or a pair of them, not {window!r}")
    h, w = sizes
    if height % h or width % w:
        raise ValueError(f"window_attention: window {h}×{w} must divide the {height}×{width} grid of q")
    return h, w


def _parse_shift(shift: int | Sequence[int], h: int, w: int) -> tuple[int, int]:
    sizes = shift if isinstance(shift, Sequence) else (shift, shift)
    is_pair = len(sizes) == 2 and all(isinstance(size, int | torch.SymInt) for size in sizes)
    if not (is_pair and 0 <= sizes[0] < h and 0 <= sizes[1] < w):
        raise ValueError(
            f"window_attention: shift must be an integer or a pair of them, at least 0 and smaller than the {h}×{w} "
            f"window, not {shift!r}"
        )
    return sizes[0], sizes[1]


def _get_xformers_unsupported_reason(q: Tensor) -> str:
    if not q.is_cuda:
        return f"xformers has no attention for tensors on {q.device.type}"
    if q.dtype == torch.float64 or q.shape[-1] % 8:
        return "xformers supports float32, float16 and bfloat16 heads of a multiple of 8 channels"
    return _get_xformers_import_error()


@assume_constant_result
def _get_xformers_import_error() -> str:
    try:
        import xformers.ops

        xformers.ops.memory_efficient_attention  # noqa: B018  (xformers reports why it is missing only on attribute access)
    except (ImportError, AttributeError) as error:
        return str(error)
    return ""


register_cases(
    SelfCheckCase(window_attention, dict.fromkeys("qkv", (1, 8, 16, 2, 16)), {"window": (8, 8)}),
    SelfCheckCase(window_attention, dict.fromkeys("qkv", (1, 16, 16, 1, 32))),
)
for _shape, _token_count, _options in (((1, 14, 7, 2, 32), 49, {"window": 7, "shift": 3}), ((2, 8, 10, 1, 16), 80, {})):
    _shapes = dict.fromkeys("qkv", _shape) | {"bias": (_shape[3], _token_count, _token_count)}
    register_cases(SelfCheckCase(window_attention, _shapes, _options, operator=BIASED_OPERATOR))
