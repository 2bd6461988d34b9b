"""Device functions that load, activate and store the tiles of the convolution kernels.

Feature maps are dense `(N, H, W, C)`. `Act` and `Epilogue` are the named tuples of `specs.py`. A field that is None
removes its code at compile time.
"""

import triton
import triton.language as tl
from triton.language import tensor as T


# fmt: off
@triton.jit
def load_affine(Act: T, n: T, c: T, C: T) -> tuple[T, T, T, T]:
    """Return the norm's mean and rstd, and the gain and offset that map x to the activation's input."""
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
    return mean, rstd, gain, offset


@triton.jit
def apply_affine(x: T, Act: T, gain: T, offset: T, index: T, mask: T) -> T:
    z = x.to(tl.float32)
    if (Act.statistics is not None or Act.scale is not None) or Act.shift is not None:
        z = z * gain[None, :] + offset[None, :]
    if Act.addend is not None:
        z += tl.load(Act.addend + index, mask, 0.0).to(tl.float32)
    return z


@triton.jit
def multiply_negative_side(value: T, z: T, Act: T) -> T:
    if Act.slope_tensor is not None:
        value = tl.where(z > 0, value, value * tl.load(Act.slope_tensor).to(tl.float32))
    if Act.slope is not None:
        value = tl.where(z > 0, value, value * Act.slope)
    return value


@triton.jit
def load_input(X: T, start: T, index: T, mask: T, Act: T, gain: T, offset: T) -> T:
    """Load a tile of the sample that begins at `start`, and activate it. Zero padding applies after the activation."""
    x = tl.load(X + start + index, mask, 0.0)
    z = apply_affine(x, Act, gain, offset, start + index, mask)
    x = multiply_negative_side(z, z, Act).to(x.dtype)  # the compiler removes both conversions of an identity
    if Act.statistics is not None or Act.shift is not None:
        x = tl.where(mask, x, tl.zeros_like(x))
    return x


@triton.jit
def locate_taps(y: T, x: T, tap_y: T, tap_x: T, c: T, H: T, W: T, C: T, REFLECT: tl.constexpr) -> tuple[T, T]:
    """Return the indices and the bounds mask of rows `(y, x)` displaced by columns `(tap_y, tap_x, c)`."""
    source_y = y[:, None] + tap_y[None, :]
    source_x = x[:, None] + tap_x[None, :]
    if REFLECT:
        source_y = tl.minimum(tl.maximum(source_y, -source_y), 2 * H - 2 - source_y)
        source_x = tl.minimum(tl.maximum(source_x, -source_x), 2 * W - 2 - source_x)
        index = (source_y * W + source_x) * C + c[None, :]
    else:
        index = ((y * W + x) * C)[:, None] + ((tap_y * W + tap_x) * C + c)[None, :]
    return index, (source_y >= 0) & (source_y < H) & (source_x >= 0) & (source_x < W)


@triton.jit
def add_residual(value: T, Epilogue: T, n: T, y: T, x: T, c: T, mask: T, H: T, W: T, C: T, SHIFT: tl.constexpr) -> T:
    """With `SHIFT` 1, the residual has half the resolution and is upsampled as it is read."""
    if Epilogue.residual is not None:
        height, width = H >> SHIFT, W >> SHIFT
        y, x = y >> SHIFT, x >> SHIFT
        mask &= ((y < height) & (x < width))[:, None]
        pointers = Epilogue.residual + n * height * width * C + ((y * width + x) * C)[:, None] + c[None, :]
        value += tl.load(pointers, mask, 0.0).to(tl.float32) * Epilogue.residual_scale
    return value


@triton.jit
def store_output(
    value: T, Y: T, Epilogue: T, GateAct: T, n: T, tile: T, y: T, x: T, row_mask: T, c: T, H: T, W: T, C: T,
    RESIDUAL_SHIFT: tl.constexpr,
) -> None:
    """Apply the epilogue to a float32 tile and store it, with the partial reductions of row `tile`.

    With `Epilogue.gate`, the tile is the gradient of `GateAct`'s output at the input `Epilogue.gate`, and the partials
    are the gradients of its scale, shift and slope. Otherwise they are the mean and the sum of squared deviations.
    """
    mask = row_mask[:, None] & (c < C)[None, :]
    index = n * H * W * C + ((y * W + x) * C)[:, None] + c[None, :]
    if Epilogue.bias is not None:
        value += tl.load(Epilogue.bias + c, c < C, 0.0).to(tl.float32)[None, :]
    value *= Epilogue.output_scale
    if Epilogue.gate is not None:
        mean, rstd, gain, offset = load_affine(GateAct, n, c, C)
        gate = tl.load(Epilogue.gate + index, mask, 0.0).to(tl.float32)
        z = apply_affine(gate, GateAct, gain, offset, index, mask)
        if Epilogue.partials is not None:
            value = tl.where(mask, value, 0.0)
            sums = Epilogue.partials + tile * (2 if GateAct.slope_tensor is None else 3) * C + c
            if GateAct.slope_tensor is not None:
                tl.store(sums + 2 * C, tl.sum(value * tl.minimum(z, 0.0), 0), c < C)
        value = multiply_negative_side(value, z, GateAct)
        if Epilogue.partials is not None:
            tl.store(sums, tl.sum(value * (gate - mean[None, :]), 0) * rstd, c < C)
            tl.store(sums + C, tl.sum(value, 0), c < C)
        if GateAct.statistics is None and GateAct.scale is not None:
            value *= gain[None, :]
    value = add_residual(value, Epilogue, n, y, x, c, mask, H, W, C, RESIDUAL_SHIFT)
    if Epilogue.output_slope is not None:
        value = tl.where(value > 0, value, value * Epilogue.output_slope)
    if Y is not None:
        rounded = value.to(Y.dtype.element_ty)
        tl.store(Y + index, rounded, mask)
        value = rounded.to(tl.float32)
    if Epilogue.gate is None and Epilogue.partials is not None:
        tile_mean = tl.sum(tl.where(mask, value, 0.0), 0) / tl.sum(row_mask.to(tl.float32), 0)
        centered = tl.where(mask, value - tile_mean[None, :], 0.0)
        tl.store(Epilogue.partials + tile * 2 * C + c, tile_mean, c < C)
        tl.store(Epilogue.partials + (tile * 2 + 1) * C + c, tl.sum(centered * centered, 0), c < C)


@triton.jit
def store_pooled_input(X: T, Pooled: T, n: T, y: T, x: T, c: T, H: T, W: T, C: T) -> None:
    """Store the 2×2 average of the raw input, which the main loop has just brought into the cache."""
    height, width = H // 2, W // 2
    mask = ((y < height) & (x < width))[:, None] & (c < C)[None, :]
    pointers = X + n * H * W * C + ((y * W + x) * 2 * C)[:, None] + c[None, :]
    total = tl.zeros(mask.shape, tl.float32)
    for tap in tl.static_range(4):
        total += tl.load(pointers + (tap // 2 * W + tap % 2) * C, mask, 0.0).to(tl.float32)
    tl.store(Pooled + n * height * width * C + ((y * width + x) * C)[:, None] + c[None, :], total * 0.25, mask)


@triton.jit
def find_mirror(i: T, size: T, PAD: tl.constexpr, SIDE: tl.constexpr) -> tuple[T, T]:
    """Return an index in a reflection-padded axis that copies `i`: its own (0), before the start (1), past the end (2).

    `SIDE` 3 combines 1 and 2, for an axis so long that no index has both.
    """
    at_start, at_end = (i >= 1) & (i <= PAD), (i >= size - 1 - PAD) & (i <= size - 2)
    if SIDE == 0:
        index, exists = i + PAD, i >= 0
    elif SIDE == 1:
        index, exists = PAD - i, at_start
    elif SIDE == 2:
        index, exists = 2 * size - 2 + PAD - i, at_end
    else:
        index, exists = tl.where(at_start, PAD - i, 2 * size - 2 + PAD - i), at_start | at_end
    return index, exists


@triton.jit
def add_mirrors(
    total: T, Padded: T, n: T, y: T, x: T, c: T, H: T, W: T, C: T,
    PAD: tl.constexpr, MIRRORS: tl.constexpr, ADD_INTERIOR: tl.constexpr,
) -> T:
    """Add the adjoint of reflection padding. `MIRRORS` is 2 if both axes are long enough for `SIDE` 3, and else 3."""
    Padded += n * (H + 2 * PAD) * (W + 2 * PAD) * C
    for side_y in tl.static_range(0, 4 if MIRRORS == 2 else 3, 3 if MIRRORS == 2 else 1):
        for side_x in tl.static_range(0, 4 if MIRRORS == 2 else 3, 3 if MIRRORS == 2 else 1):
            if ADD_INTERIOR or side_y + side_x > 0:
                source_y, exists_y = find_mirror(y, H, PAD, side_y)
                source_x, exists_x = find_mirror(x, W, PAD, side_x)
                mask = (exists_y & exists_x & (y < H))[:, None] & (c < C)[None, :]
                index = ((source_y * (W + 2 * PAD) + source_x) * C)[:, None] + c[None, :]
                total += tl.load(Padded + index, mask, 0.0).to(tl.float32)
    return total


@triton.jit
def locate_border_pixels(pixel: T, H: T, W: T, BORDER: tl.constexpr) -> tuple[T, T]:
    """Enumerate the outermost `BORDER` rows of a map, and then the outermost columns of the remaining rows."""
    side_pixel = pixel - 2 * BORDER * W
    row, column = pixel // W, side_pixel % (2 * BORDER)
    y = tl.where(side_pixel < 0, tl.where(row < BORDER, row, H - 2 * BORDER + row), BORDER + side_pixel // (2 * BORDER))
    return y, tl.where(side_pixel < 0, pixel % W, tl.where(column < BORDER, column, W - 2 * BORDER + column))
# fmt: on
