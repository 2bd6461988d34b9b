"""The prologue and the epilogue that the kernels of this package share, on tiles of pixels × channels.

Feature maps are dense `(N, H, W, C)`. `Act`, `OutAct`, `Epilogue` and `Out` are named tuples, in which a field that is
None removes its code at compile time. Functions that return parameters are separate, so that a loop can reuse them.
"""

import triton
import triton.language as tl
from triton.language import tensor as T


# fmt: off
@triton.jit
def load_affine(Act: T, n: T, c: T, C: T) -> tuple[T, T, T, T]:
    """Return the gain and the offset that map x to the activation's input, and the norm's mean and rstd."""
    mean = tl.zeros(c.shape, tl.float32)
    rstd = tl.full(c.shape, 1.0, tl.float32)
    if Act.statistics is not None:
        mean = tl.load(Act.statistics + n * 2 * C + c, c < C, 0.0)
        rstd = tl.load(Act.statistics + (n * 2 + 1) * C + c, c < C, 0.0)
    gain = rstd
    if Act.scale is not None:
        gain *= Act.scale_offset + tl.load(Act.scale + n * Act.scale_stride + c, c < C, 0.0).to(tl.float32)
    offset = -mean * gain
    if Act.shift is not None:
        offset += tl.load(Act.shift + n * Act.shift_stride + c, c < C, 0.0).to(tl.float32)
    return gain, offset, mean, rstd


@triton.jit
def load_bias(Epilogue: T, c: T, C: T) -> T:
    bias = tl.zeros(c.shape, tl.float32)
    if Epilogue.bias is not None:
        bias = tl.load(Epilogue.bias + c, c < C, 0.0).to(tl.float32) * Epilogue.output_scale
    return bias


@triton.jit
def apply_affine(x: T, Act: T, affine: T, start: T, index: T, mask: T) -> T:
    z = x.to(tl.float32)
    if (Act.statistics is not None or Act.scale is not None) or Act.shift is not None:
        z = z * affine[0][None, :] + affine[1][None, :]
    if Act.addend is not None:
        z += tl.load(Act.addend + start + index, mask, 0.0).to(tl.float32)
    return z


@triton.jit
def multiply_negative_side(value: T, z: T, Act: T) -> T:
    if Act.slope_tensor is not None:
        value = tl.where(z > 0, value, value * tl.load(Act.slope_tensor).to(tl.float32))
    if Act.slope is not None:
        value = tl.where(z > 0, value, value * Act.slope)
    return value


@triton.jit
def load_input(X: T, start: T, index: T, mask: T, Act: T, affine: T) -> T:
    """Load the elements at the 64-bit `start` plus `index`, and activate them. Zero padding follows the activation."""
    x = tl.load(X + start + index, mask, 0.0)
    z = apply_affine(x, Act, affine, start, index, mask)
    x = multiply_negative_side(z, z, Act).to(x.dtype)  # the compiler removes both conversions of an identity
    if Act.statistics is not None or Act.shift is not None:
        x = tl.where(mask, x, tl.zeros_like(x))
    return x


@triton.jit
def pad_index(i: T, size: T, REFLECT: tl.constexpr) -> tuple[T, T]:
    """Return the index that the position `i` of a padded axis reads, and whether it is in range."""
    if REFLECT:
        i = tl.minimum(tl.maximum(i, -i), 2 * size - 2 - i)
    return i, (i >= 0) & (i < size)


@triton.jit
def locate_taps(
    phase: T, KERNEL: tl.constexpr, STRIDE: tl.constexpr, PAD: tl.constexpr, TRANSPOSED: tl.constexpr,
) -> tuple[T, T, T]:
    """Return the number of taps along one axis, and the first tap's input offset and filter index.

    A transposed convolution is one correlation of stride 1 for each `phase` of the output, whose taps descend through
    the filter by `STRIDE`.
    """
    count, offset, first = KERNEL, -PAD, 0
    if TRANSPOSED:
        count = KERNEL // STRIDE if KERNEL % STRIDE == 0 else tl.cdiv(KERNEL - (phase + PAD) % STRIDE, STRIDE)
        offset, first = (phase + PAD) // STRIDE - (count - 1), (phase + PAD) % STRIDE + (count - 1) * STRIDE
    return count, offset, first


@triton.jit
def locate_filter(tap: T, c: T, out_c: T, C: T, out_C: T, KERNEL: tl.constexpr, TRANSPOSED: tl.constexpr) -> T:
    """The filter is `(out_C, KERNEL², C)`, or `(C, KERNEL², out_C)` if `TRANSPOSED`."""
    if TRANSPOSED:
        index = ((c * (KERNEL * KERNEL) + tap) * out_C)[:, None] + out_c[None, :]
    else:
        index = (tap * C + c)[:, None] + (out_c * (KERNEL * KERNEL) * C)[None, :]
    return index


@triton.jit
def add_residual(value: T, Epilogue: T, n: T, y: T, x: T, c: T, mask: T, H: T, W: T, C: T, SHIFT: tl.constexpr) -> T:
    """With `SHIFT` 1, the residual has half the resolution and is upsampled as it is read."""
    if Epilogue.residual is not None:
        height, width = H >> SHIFT, W >> SHIFT
        y, x = y >> SHIFT, x >> SHIFT
        if SHIFT:
            mask &= ((y < height) & (x < width))[:, None]
        pointers = Epilogue.residual + n * height * width * C + (((y * width + x) * C)[:, None] + c[None, :])
        value += tl.load(pointers, mask, 0.0).to(tl.float32) * Epilogue.residual_scale
    return value


@triton.jit
def store_output(
    value: T, totals: T, count: T, Out: T, Epilogue: T, OutAct: T, bias: T, affine: T,
    n: T, y: T, x: T, pixel_mask: T, c: T, H: T, W: T, C: T, RESIDUAL_SHIFT: tl.constexpr,
) -> tuple[T, T, T]:
    """Apply the epilogue to a float32 tile and store it. Return the three elementwise `totals` with this tile added.

    With `Epilogue.activation_input`, they are for the gradients of `OutAct`'s scale, shift and slope. Otherwise they
    are the mean and the sum of squared deviations of `count` tiles. A `count` below 1 adds nothing to those.
    """
    first, second, third = totals
    mask = pixel_mask[:, None] & (c < C)[None, :]
    start, index = n * H * W * C, ((y * W + x) * C)[:, None] + c[None, :]
    value = value * Epilogue.output_scale + bias[None, :]
    if Epilogue.activation_input is not None:
        inputs = tl.load(Epilogue.activation_input + start + index, mask, 0.0).to(tl.float32)
        z = apply_affine(inputs, OutAct, affine, start, index, mask)
        if Out.partials is not None:
            value = tl.where(mask, value, 0.0)
        third += value * tl.minimum(z, 0.0)
        value = multiply_negative_side(value, z, OutAct)
        first, second = first + value * (inputs - affine[2][None, :]), second + value
        if OutAct.statistics is None and OutAct.scale is not None:
            value *= affine[0][None, :]
    value = add_residual(value, Epilogue, n, y, x, c, mask, H, W, C, RESIDUAL_SHIFT)
    if Epilogue.output_slope is not None:
        value = tl.where(value > 0, value, value * Epilogue.output_slope)
    if Out.y is not None:
        rounded = value.to(Out.y.dtype.element_ty)
        tl.store(Out.y + start + index, rounded, mask)
        value = rounded.to(tl.float32)
    if Out.counts is not None:  # Welford's update
        weight, delta = tl.where(count > 0, 1.0 / tl.maximum(count, 1), 0.0), value - first
        first, second = first + delta * weight, second + delta * tl.where(count > 0, 1 - weight, 0.0) * delta
    return first, second, third


@triton.jit
def store_partials(totals: T, count: T, Out: T, OutAct: T, affine: T, tile: T, pixel_mask: T, c: T, C: T) -> None:
    """Reduce the `totals` of `count` calls of `store_output` over their pixels, into row `tile` of `Out.partials`."""
    first, second, third = totals
    if Out.counts is not None:
        pixel_count, mask = tl.sum(pixel_mask.to(tl.float32), 0), pixel_mask[:, None]
        mean = tl.sum(tl.where(mask, first, 0.0), 0) / tl.maximum(pixel_count, 1.0)
        deviation = first - mean[None, :]
        tl.store(Out.partials + tile * 2 * C + c, mean, c < C)
        squares = tl.sum(tl.where(mask, second + count * deviation * deviation, 0.0), 0)
        tl.store(Out.partials + (tile * 2 + 1) * C + c, squares, c < C)
        tl.store(Out.counts + tile, pixel_count * count)
    elif Out.partials is not None:
        Sums = Out.partials + tile * (2 if OutAct.slope_tensor is None else 3) * C + c
        tl.store(Sums, tl.sum(first, 0) * affine[3], c < C)
        tl.store(Sums + C, tl.sum(second, 0), c < C)
        if OutAct.slope_tensor is not None:
            tl.store(Sums + 2 * C, tl.sum(third, 0), c < C)


@triton.jit
def finish_tile(
    value: T, Out: T, Epilogue: T, OutAct: T, n: T, tile: T, y: T, x: T, c: T, H: T, W: T, C: T,
    RESIDUAL_SHIFT: tl.constexpr,
) -> None:
    """The whole epilogue of a program that computes one tile."""
    zero, mask, affine = tl.zeros_like(value), (y < H) & (x < W), load_affine(OutAct, n, c, C)
    totals = store_output(value, (zero, zero, zero), 1, Out, Epilogue, OutAct, load_bias(Epilogue, c, C), affine,
                          n, y, x, mask, c, H, W, C, RESIDUAL_SHIFT)
    if Out.counts is not None:
        totals = totals[0], zero, zero
    store_partials(totals, 1, Out, OutAct, affine, tile, mask, c, C)


@triton.jit
def store_pooled_input(X: T, Pooled: T, n: T, y: T, x: T, pixel_mask: T, c: T, H: T, W: T, C: T) -> None:
    """Store the 2×2 average of the raw input, which is still in the cache."""
    height, width = H // 2, W // 2
    mask = (pixel_mask & (y < height) & (x < width))[:, None] & (c < C)[None, :]
    pointers = X + n * H * W * C + (((y * W + x) * 2 * C)[:, None] + c[None, :])
    total = tl.zeros(mask.shape, tl.float32)
    for tap in tl.static_range(4):
        total += tl.load(pointers + (tap // 2 * W + tap % 2) * C, mask, 0.0).to(tl.float32)
    tl.store(Pooled + n * height * width * C + (((y * width + x) * C)[:, None] + c[None, :]), total * 0.25, mask)
# fmt: on
