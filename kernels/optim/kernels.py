"""The Triton kernel of `FusedAdam`. A program updates `BLOCK` consecutive elements of one parameter."""

import triton
import triton.language as tl
from triton.language import tensor as T

ROW_LENGTH = tl.constexpr(7)  # six addresses and the element count


@triton.jit
def compute_bias_correction(x: T) -> T:
    """Return 1 − exp(x). Near zero the series avoids the cancellation."""
    small = tl.maximum(x, -0.1)
    series = -small * (1 + small / 2 * (1 + small / 3 * (1 + small / 4 * (1 + small / 5))))
    return tl.where(x > -0.1, series, 1 - tl.exp(x))


@triton.jit
def load_pointer(Address: T) -> T:
    return tl.load(Address).to(tl.pointer_type(tl.float32))


# fmt: off
@triton.jit
def adam_kernel(
    Table: T, Programs: T, GradScale: T, Overflow: T, lr: T, weight1: T, weight2: T, log_beta1: T, log_beta2: T,
    eps: T, weight_decay: T, ema_weight: T, BLOCK: tl.constexpr,
) -> None:
    Row = Table + tl.load(Programs + 2 * tl.program_id(0)) * ROW_LENGTH
    index = tl.load(Programs + 2 * tl.program_id(0) + 1).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    numel = tl.load(Row + 6)
    mask = index < numel
    Parameter, Grad = load_pointer(Row) + index, load_pointer(Row + 1) + index
    ExpAvg, ExpAvgSq = load_pointer(Row + 2) + index, load_pointer(Row + 3) + index
    Average, step = load_pointer(Row + 5) + index, tl.load(load_pointer(Row + 4))
    average_mask = index < tl.where(tl.load(Row + 5) != 0, numel, 0)

    # All loads precede the first store, which the compiler must assume to alias them.
    value, grad = tl.load(Parameter, mask, 0.0), tl.load(Grad, mask, 0.0)
    exp_avg = tl.load(ExpAvg, index < tl.where(weight1 < 1, numel, 0), 0.0)  # with β₁ = 0 it has no effect
    exp_avg_sq, average = tl.load(ExpAvgSq, mask, 0.0), tl.load(Average, average_mask, 0.0)
    if GradScale is not None:
        grad /= tl.load(GradScale)
        tl.store(Grad, grad, mask)
    is_finite = True if Overflow is None else tl.load(Overflow) == 0
    if is_finite:
        grad += weight_decay * value
        exp_avg += weight1 * (grad - exp_avg)
        exp_avg_sq += weight2 * (grad * grad - exp_avg_sq)
        step_size = lr / compute_bias_correction(step * log_beta1)
        rms_correction = tl.rsqrt(compute_bias_correction(step * log_beta2))
        value -= step_size * exp_avg / (tl.sqrt_rn(exp_avg_sq) * rms_correction + eps)
        tl.store(ExpAvg, exp_avg, mask)
        tl.store(ExpAvgSq, exp_avg_sq, mask)
        tl.store(Parameter, value, mask)
    tl.store(Average, average + ema_weight * (value - average), average_mask)
# fmt: on
