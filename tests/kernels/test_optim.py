"""`FusedAdam` against `torch.optim.Adam` and `torch.lerp` in float64."""

import pytest
import torch

from allaprima.kernels import FusedAdam, fused_conv2d
from allaprima.kernels.conv import filters, specs
from tests.kernels.helpers import DEVICE, assert_compiles, randn

SHAPES = [(), (3,), (5, 1700), (6, 5, 3, 3), (0,)]


def create_parameter(shape, seed=0):
    x = randn(*shape, seed=seed)
    return (x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x).requires_grad_()


def set_gradients(parameters, seed, scale=1.0):
    for parameter in parameters:
        parameter.grad = torch.empty_like(parameter).copy_(scale * randn(*parameter.shape, seed=seed))


@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize("betas", [(0.0, 0.999), (0.5, 0.9)])
def test_steps_and_averages_equal_the_reference(betas, backend):
    actual = [create_parameter(shape) for shape in [*SHAPES, (9,)]]  # the last one is averaged but not optimized
    expected = [parameter.detach().double().requires_grad_() for parameter in actual]
    averages, expected_averages = ([torch.ones_like(p) for p in group[1:]] for group in (actual, expected))
    options = {"lr": 0.1, "betas": betas, "weight_decay": 0.3}
    optimizer, reference = (
        FusedAdam(actual[:-1], **options, backend=backend),
        torch.optim.Adam(expected[:-1], **options),
    )
    for step in range(1, 4):
        set_gradients(actual + expected, step)
        optimizer.step(ema=list(zip(averages, actual[1:], strict=True)), ema_weight=0.25)
        reference.step()
        expected_averages = [a.lerp(p.detach(), 0.25) for a, p in zip(expected_averages, expected[1:], strict=True)]
    torch.testing.assert_close(actual + averages, expected + expected_averages, rtol=1e-5, atol=1e-5, check_dtype=False)


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_overflow_skips_the_update_but_not_the_average(backend):
    parameter, average, expected = create_parameter((7,)), torch.zeros(7, device=DEVICE), create_parameter((7,))
    optimizer, scaler = FusedAdam([parameter], 0.1, weight_decay=0.5, backend=backend), torch.GradScaler(DEVICE, 1024.0)
    reference, initial = torch.optim.Adam([expected], 0.1, weight_decay=0.5), parameter.detach().clone()
    for factor in (torch.inf, 1.0):
        set_gradients([parameter], 1, factor * scaler.scale(torch.ones((), device=DEVICE)))
        scaler.step(optimizer, ema=[(average, parameter)], ema_weight=0.5)
        scaler.update()
    set_gradients([expected], 1)
    reference.step()
    torch.testing.assert_close((parameter, average), (expected, initial / 4 + expected / 2))
    assert optimizer.state[parameter]["step"] == 1


@pytest.mark.parametrize(
    ("size", "channels", "resample"), [(3, 5, None), (1, 5, None), (3, 5, "down"), (3, 5, "up"), (3, 12, "up")]
)
def test_cached_filters_follow_their_weights(monkeypatch, size, channels, resample):
    monkeypatch.setattr(specs, "MIN_CHANNELS_FOR_BOX_PASS", 12)
    conversions, copy_filter = [], filters._copy_filter
    monkeypatch.setattr(filters, "_copy_filter", lambda *args: conversions.append(args) or copy_filter(*args))
    x, weight = randn(1, 7, 4, 6, dtype=torch.float16), create_parameter((channels, 7, size, size))
    optimizer = FusedAdam([weight], 0.1, backend="triton")

    @torch.no_grad()
    def assert_output_is_current(expected_conversion_count):
        conversions.clear()
        actual = fused_conv2d(x, weight, resample=resample, backend="triton")
        assert len(conversions) == expected_conversion_count
        assert torch.equal(actual, fused_conv2d(x, weight.clone(), resample=resample, backend="triton"))

    assert_output_is_current(1)
    set_gradients([weight], 1)
    optimizer.step()
    assert_output_is_current(0)
    with torch.no_grad():
        weight.mul_(2)
    assert_output_is_current(1)


def test_mismatched_gradient_strides_are_refused_by_the_kernel():
    weight = create_parameter((4, 5, 3, 3))
    weight.grad = randn(4, 5, 3, 3)
    with pytest.raises(RuntimeError, match="strides"):
        FusedAdam([weight], backend="triton").step()


def launch_adam():
    for betas in ((0.0, 0.99), (0.5, 0.99)):
        parameter = torch.zeros(10, requires_grad=True)
        parameter.grad = torch.zeros(10)
        optimizer = FusedAdam([parameter], betas=betas, backend="triton")
        if betas[0]:
            optimizer.grad_scale, optimizer.found_inf = torch.ones(()), torch.zeros(())
        optimizer.step()


def test_kernel_compiles_without_spills():
    assert assert_compiles(launch_adam) == {"adam_kernel"}
