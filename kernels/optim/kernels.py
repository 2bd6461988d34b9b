"""The Triton kernel of `FusedAdam`.

A tensor is `(rows, taps, columns)`, as a channels-last weight is `(K, size², C)`. A program updates every tap of
`BLOCK` (row, column) pairs, so it holds all the values that those pairs' filter needs.
"""

import triton
import triton.language as tl
from triton.language import tensor as T

ROW_LENGTH = tl.constexpr(15)  # see `ops._describe_tensor`


@triton.jit
def compute_bias_correction(x: T) -> T:
    """Return 1 − exp(x). Near zero the series avoids the cancellation."""
    small = tl.maximum(x, -0.1)
    series = -small * (1 + small / 2 * (1 + small / 3 * (1 + small / 4 * (1 + small / 5))))
    return tl.where(x > -0.1, series, 1 - tl.exp(x))


# fmt: off
@triton.jit
def adam_kernel(
    Table: T, Programs: T, Step: T, GradScale: T, Overflow: T, lr: T, weight1: T, weight2: T, log_beta1: T,
    log_beta2: T, eps: T, weight_decay: T, ema_weight: T, HAS_MOMENTUM: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    Row = Table + tl.load(Programs + 2 * tl.program_id(0)) * ROW_LENGTH
    Parameter = tl.load(Row).to(tl.pointer_type(tl.float32))
    Grad = tl.load(Row + 1).to(tl.pointer_type(tl.float32))
    ExpAvg = tl.load(Row + 2).to(tl.pointer_type(tl.float32))
    ExpAvgSq = tl.load(Row + 3).to(tl.pointer_type(tl.float32))
    Average = tl.load(Row + 4).to(tl.pointer_type(tl.float32))
    numel, rows = tl.load(Row + 6), tl.load(Row + 7).to(tl.int32)
    taps, columns = tl.load(Row + 8).to(tl.int32), tl.load(Row + 9).to(tl.int32)
    pair = tl.load(Programs + 2 * tl.program_id(0) + 1) * BLOCK + tl.arange(0, BLOCK)
    row, column = (pair // columns).to(tl.int64), pair % columns
    first = row * taps * columns + column

    updates, averages = tl.load(Row + 1) != 0, tl.load(Row + 4) != 0
    if Overflow is not None:
        updates &= tl.load(Overflow) == 0
    step_size = lr / compute_bias_correction(tl.load(Step) * log_beta1)
    rms_correction = tl.rsqrt(compute_bias_correction(tl.load(Step) * log_beta2))
    for tap in range(taps):
        index = first + tap * columns
        mask = index < numel
        value = tl.load(Parameter + index, mask, 0.0)
        if updates:
            grad = tl.load(Grad + index, mask, 0.0)
            exp_avg_sq = tl.load(ExpAvgSq + index, mask, 0.0)
            if GradScale is not None:
                grad /= tl.load(GradScale)
            grad += weight_decay * value
            exp_avg_sq += weight2 * (grad * grad - exp_avg_sq)
            tl.store(ExpAvgSq + index, exp_avg_sq, mask)
            if HAS_MOMENTUM:
                exp_avg = tl.load(ExpAvg + index, mask, 0.0)
                grad = exp_avg + weight1 * (grad - exp_avg)
                tl.store(ExpAvg + index, grad, mask)
            value -= step_size * grad / (tl.sqrt_rn(exp_avg_sq) * rms_correction + eps)
            tl.store(Parameter + index, value, mask)
        if averages:
            average = tl.load(Average + index, mask, 0.0)
            tl.store(Average + index, average + ema_weight * (value - average), mask)

    # The rest equals the convolution's `filter_kernel`, with its sizes known only at run time.
    tl.debug_barrier()
    size, filter_size = tl.load(Row + 10).to(tl.int32), tl.load(Row + 11).to(tl.int32)
    flipped, box, filter_taps = tl.load(Row + 12) != 0, filter_size - size, filter_size * filter_size
    scale = tl.where(flipped, 4.0, 1.0) * tl.where(box > 0, 0.25, 1.0)
    for tap in range(filter_taps):
        total = tl.zeros([BLOCK], tl.float32)
        for y in range(tl.maximum(tap // filter_size - box, 0), tl.minimum(tap // filter_size + 1, size)):
            for x in range(tl.maximum(tap % filter_size - box, 0), tl.minimum(tap % filter_size + 1, size)):
                total += tl.load(Parameter + first + (y * size + x) * columns, row < rows, 0.0)
        target = (row * filter_taps + tap) * columns + column
        if flipped:
            target = (column * filter_taps + filter_taps - 1 - tap).to(tl.int64) * rows + row
        if tl.load(Row + 13) != 0:
            tl.store(tl.load(Row + 5).to(tl.pointer_type(tl.bfloat16)) + target, total * scale, row < rows)
        else:
            tl.store(tl.load(Row + 5).to(tl.pointer_type(tl.float16)) + target, total * scale, row < rows)
# fmt: on
