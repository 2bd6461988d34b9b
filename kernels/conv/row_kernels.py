"""The convolution of narrow layers and its weight gradient. A program streams down a strip of `BLOCK_M` columns.

The horizontal taps of a pixel are consecutive in memory. They form a window of `taps × C` values, which is loaded in
chunks of `BLOCK_K`. Each input row is loaded and activated once, and contributes to `DEPTH` output rows: step `i`
reads the input rows `i × stride + r`, and pairs them with the filter rows `a × stride + r` for the output row `i − a`.
"""

import triton
import triton.language as tl
from triton.language import tensor as T

from .tile_kernels import (
    load_affine,
    load_bias,
    load_input,
    locate_filter,
    locate_taps,
    pad_index,
    store_output,
    store_partials,
    store_pooled_input,
)


# fmt: off
@triton.jit
def locate_strip(strip: T, H: T, W: T, strip_height: T, BLOCK_M: tl.constexpr) -> tuple[T, T, T]:
    """Return the sample, the first row and the columns of a strip."""
    column_count, row_count = tl.cdiv(W, BLOCK_M), tl.cdiv(H, strip_height)
    n, x = strip // (column_count * row_count), strip % column_count * BLOCK_M + tl.arange(0, BLOCK_M)
    return n.to(tl.int64), strip // column_count % row_count * strip_height, x


@triton.jit
def locate_chunk(CHUNK: tl.constexpr, C: tl.constexpr, BLOCK_K: tl.constexpr) -> tuple[T, T]:
    """Return the tap and the channel of each column of a chunk."""
    tap = (CHUNK * BLOCK_K + tl.arange(0, BLOCK_K)) // C
    return tap, (CHUNK * BLOCK_K % C + tl.arange(0, BLOCK_K)) % C


@triton.jit
def locate_window(
    first_x: T, tap_count: T, Act: T, n: T, W: T, C: tl.constexpr, REFLECT: tl.constexpr, CHUNKS: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> T:
    """Return each chunk's indices within a row, its mask and its activation's parameters."""
    chunks = ()
    for chunk in tl.static_range(CHUNKS):
        tap, c = locate_chunk(chunk, C, BLOCK_K)
        x, mask = pad_index(first_x[:, None] + tap[None, :], W, REFLECT)
        chunks += ((x * C + c[None, :], mask & (tap < tap_count)[None, :], load_affine(Act, n, c, C)),)  # type: ignore
    return chunks


@triton.jit
def load_chunk(X: T, chunk: T, Act: T, n: T, y: T, H: T, W: T, C: tl.constexpr, REFLECT: tl.constexpr) -> T:
    index, mask, affine = chunk
    row, _ = pad_index(y, H, REFLECT)
    _, is_inside = pad_index(tl.zeros_like(index) + y, H, REFLECT)
    return load_input(X, (n * H + row) * W * C, index, mask & is_inside, Act, affine)


@triton.jit
def add_product(accumulators: T, INDEX: tl.constexpr, a: T, b: T) -> T:
    total = tl.dot(a, b, accumulators[INDEX], input_precision="ieee")
    return accumulators[:INDEX] + (total,) + accumulators[INDEX + 1 :]  # noqa: RUF005 (Triton cannot unpack with *)


@triton.jit(do_not_specialize=["H", "W", "out_H", "out_W", "strip_height"])
def row_conv_kernel(
    X: T, Filter: T, Shortcut: T, ShortcutFilter: T, Out: T, Act: T, OutAct: T, Epilogue: T, H: T, W: T, out_H: T,
    out_W: T, strip_height: T, C: tl.constexpr, OUT_C: tl.constexpr, KERNEL: tl.constexpr, STRIDE: tl.constexpr,
    PAD: tl.constexpr, REFLECT: tl.constexpr, TRANSPOSED: tl.constexpr, RESIDUAL_SHIFT: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, STAGES: tl.constexpr,
) -> None:
    """With `REFLECT` and `TRANSPOSED`, which need a 3×3 filter, the padding's gradient is added to its mirror's."""
    PHASES: tl.constexpr = STRIDE if TRANSPOSED else 1
    STEP: tl.constexpr = STRIDE // PHASES
    TAPS: tl.constexpr = (KERNEL + PHASES - 1) // PHASES
    TAP_STEP: tl.constexpr = -STRIDE if TRANSPOSED else 1
    DEPTH: tl.constexpr = (TAPS + STEP - 1) // STEP
    CHUNKS: tl.constexpr = (TAPS * C + BLOCK_K - 1) // BLOCK_K
    CHANNEL_BLOCKS: tl.constexpr = (OUT_C + BLOCK_N - 1) // BLOCK_N
    POOL_N: tl.constexpr = BLOCK_K if CHANNEL_BLOCKS == 1 else BLOCK_K // 2
    tile, channel_block = tl.program_id(0) // CHANNEL_BLOCKS, tl.program_id(0) % CHANNEL_BLOCKS
    phase_y, phase_x, out_c = tile // PHASES % PHASES, tile % PHASES, channel_block * BLOCK_N + tl.arange(0, BLOCK_N)
    grid_H, grid_W = tl.cdiv(out_H, PHASES), tl.cdiv(out_W, PHASES)
    n, first_row, x = locate_strip(tile // (PHASES * PHASES), grid_H, grid_W, strip_height, BLOCK_M)
    row_count = tl.minimum(strip_height, tl.cdiv(out_H - phase_y, PHASES) - first_row)
    taps_y, offset_y, first_y = locate_taps(phase_y, KERNEL, STRIDE, PAD, TRANSPOSED)
    taps_x, offset_x, first_x = locate_taps(phase_x, KERNEL, STRIDE, PAD, TRANSPOSED)
    window = locate_window(x * STEP + offset_x, taps_x, Act, n, W, C, REFLECT and not TRANSPOSED, CHUNKS, BLOCK_K)

    filters = ()
    for item in tl.static_range(TAPS * CHUNKS):
        tap_x, c = locate_chunk(item % CHUNKS, C, BLOCK_K)
        tap_y = tl.full([BLOCK_K], item // CHUNKS, tl.int32)
        tap = (first_y + tap_y * TAP_STEP) * KERNEL + first_x + tap_x * TAP_STEP
        mask = ((tap_x < taps_x) & (tap_y < taps_y))[:, None] & (out_c < OUT_C)[None, :]
        filters += (tl.load(Filter + locate_filter(tap, c, out_c, C, OUT_C, KERNEL, TRANSPOSED), mask, 0.0),)  # type: ignore
    if Shortcut is not None:  # `OutAct` is then the identity
        shortcut_chunk, c = locate_window(x, 1, OutAct, n, W, C, False, 1, BLOCK_K)[0], tl.arange(0, BLOCK_K)[:, None]
        shortcut_filter = tl.load(ShortcutFilter + out_c[None, :] * C + c, (c < C) & (out_c < OUT_C)[None, :], 0.0)

    bias, affine, out_x = load_bias(Epilogue, out_c, OUT_C), load_affine(OutAct, n, out_c, OUT_C), x * PHASES + phase_x
    zero = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    pending, totals = (zero,) * (DEPTH - 1), (zero, zero, zero)
    for i in tl.range(first_row, first_row + row_count + DEPTH - 1, num_stages=STAGES):
        rows = (zero,) + pending  # noqa: RUF005
        if Shortcut is not None:
            shortcut = load_chunk(Shortcut, shortcut_chunk, OutAct, n, i, H, W, C, False)
            rows = add_product(rows, 0, shortcut, shortcut_filter)
        for r in tl.static_range(STEP):
            for chunk in tl.static_range(CHUNKS):
                y = i * STEP + r + offset_y
                inputs = load_chunk(X, window[chunk], Act, n, y, H, W, C, REFLECT and not TRANSPOSED)
                if REFLECT and TRANSPOSED:
                    inputs += load_mirrors(X, window[chunk], Act, n, y, x, H, W, C, chunk, BLOCK_K)
                for a in tl.static_range(DEPTH):
                    if a * STEP + r < TAPS:
                        rows = add_product(rows, a, inputs, filters[(a * STEP + r) * CHUNKS + chunk])
        if REFLECT and TRANSPOSED:  # the padding's rows −1 and H are mirrors of the rows 1 and H − 2
            rows = rows[0] + tl.where(i == 1, rows[2], 0.0), rows[1], rows[2] + tl.where(i == H, rows[0], 0.0)
        out_y, count = tl.zeros_like(x) + (i - (DEPTH - 1)), i - (DEPTH - 1) - first_row + 1
        is_stored = (out_y >= first_row) & (out_x < out_W)
        totals = store_output(rows[DEPTH - 1], totals, count, Out, Epilogue, OutAct, bias, affine, n,
                              out_y * PHASES + phase_y, out_x, is_stored, out_c, out_H, out_W, OUT_C, RESIDUAL_SHIFT)
        if Out.pooled is not None:
            pooled_c = channel_block * POOL_N + tl.arange(0, POOL_N)
            store_pooled_input(X, Out.pooled, n, out_y, x, is_stored, pooled_c, H, W, C)
        pending = rows[: DEPTH - 1]
    store_partials(totals, row_count, Out, OutAct, affine, tile.to(tl.int64), out_x < out_W, out_c, OUT_C)


@triton.jit
def load_mirrors(
    X: T, chunk: T, Act: T, n: T, y: T, x: T, H: T, W: T, C: tl.constexpr, CHUNK: tl.constexpr, BLOCK_K: tl.constexpr,
) -> T:
    """Load the first column for the last tap of column 1, and the last column for the first tap of column W − 2."""
    tap, c = locate_chunk(CHUNK, C, BLOCK_K)
    mask = ((x == 1)[:, None] & (tap == 2)[None, :]) | ((x == W - 2)[:, None] & (tap == 0)[None, :])
    index = (x[:, None] + 1 - tap[None, :]) * C + c[None, :]
    return load_chunk(X, (index, mask, chunk[2]), Act, n, y, H, W, C, False)


@triton.jit(do_not_specialize=["H", "W", "out_H", "out_W", "strip_height"])
def row_weight_gradient_kernel(
    X: T, Y: T, Partials: T, Sums: T, Act: T, OutAct: T, H: T, W: T, out_H: T, out_W: T, strip_height: T,
    C: tl.constexpr, OUT_C: tl.constexpr, KERNEL: tl.constexpr, STRIDE: tl.constexpr, PAD: tl.constexpr,
    REFLECT: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, STAGES: tl.constexpr,
) -> None:
    """Correlate the filter's input side `X` with its output side `Y` over one strip, and sum `Y` for the bias.

    `Partials` is `(strips, OUT_C, KERNEL, KERNEL × C)`, and `Sums` is `(strips, OUT_C)`.
    """
    DEPTH: tl.constexpr = (KERNEL + STRIDE - 1) // STRIDE
    CHUNKS: tl.constexpr = (KERNEL * C + BLOCK_K - 1) // BLOCK_K
    CHANNEL_BLOCKS: tl.constexpr = (OUT_C + BLOCK_N - 1) // BLOCK_N
    strip = tl.program_id(0) // CHANNEL_BLOCKS
    out_c = tl.program_id(0) % CHANNEL_BLOCKS * BLOCK_N + tl.arange(0, BLOCK_N)
    n, first_row, x = locate_strip(strip, out_H, out_W, strip_height, BLOCK_M)
    end_row = tl.minimum(first_row + strip_height, out_H)
    window = locate_window(x * STRIDE - PAD, KERNEL, Act, n, W, C, REFLECT, CHUNKS, BLOCK_K)
    out_index, out_mask = x[:, None] * OUT_C + out_c[None, :], (x < out_W)[:, None] & (out_c < OUT_C)[None, :]
    out_affine = load_affine(OutAct, n, out_c, OUT_C)

    gradients = (tl.zeros([BLOCK_K, BLOCK_N], tl.float32),) * (KERNEL * CHUNKS)
    pending = (tl.zeros([BLOCK_M, BLOCK_N], Y.dtype.element_ty),) * (DEPTH - 1)
    total = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for i in tl.range(first_row, end_row + DEPTH - 1, num_stages=STAGES):
        mask = out_mask & (tl.zeros_like(out_index) + i < end_row)
        outputs = load_input(Y, (n * out_H + i) * out_W * OUT_C, out_index, mask, OutAct, out_affine)
        rows = (outputs,) + pending  # noqa: RUF005
        total += outputs.to(tl.float32)
        for r in tl.static_range(STRIDE):
            for chunk in tl.static_range(CHUNKS):
                inputs = tl.trans(load_chunk(X, window[chunk], Act, n, i * STRIDE + r - PAD, H, W, C, REFLECT))
                for a in tl.static_range(DEPTH):
                    if a * STRIDE + r < KERNEL:
                        gradients = add_product(gradients, (a * STRIDE + r) * CHUNKS + chunk, inputs, rows[a])
        # Triton does not pipeline a loop that passes a variable on unchanged, so this condition is always true.
        pending = ()
        for a in tl.static_range(DEPTH - 1):
            pending += (tl.where(strip_height > 0, rows[a], tl.zeros_like(outputs)) if a else outputs,)

    row = strip.to(tl.int64) * OUT_C + out_c
    for item in tl.static_range(KERNEL * CHUNKS):
        column = item % CHUNKS * BLOCK_K + tl.arange(0, BLOCK_K)
        pointers = Partials + ((row * KERNEL + item // CHUNKS) * (KERNEL * C))[None, :] + column[:, None]
        tl.store(pointers, gradients[item], (column < KERNEL * C)[:, None] & (out_c < OUT_C)[None, :])
    if Sums is not None:
        tl.store(Sums + row, tl.sum(total, 0), out_c < OUT_C)
# fmt: on
