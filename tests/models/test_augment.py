import pytest
import torch
import torch.nn.functional as F

from allaprima.models.augment import RANDOM_VALUE_COUNT, diff_augment
from tests.seeded import create_normal


def sample_uniform(count):
    return torch.rand(count, RANDOM_VALUE_COUNT, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def augment_reference(image, uniform):
    """Apply the paper's transformations sequentially to a 16×24 image."""
    brightness, saturation, contrast, shift_y, shift_x, y, x = uniform.tolist()
    image = image + brightness - 0.5
    image = (image - image.mean(0)) * 2 * saturation + image.mean(0)
    image = (image - image.mean()) * (contrast + 0.5) + image.mean()
    top, left, y, x = int(shift_y * 5), int(shift_x * 7), int(y * 17), int(x * 25)
    image = F.pad(image, (3, 3, 2, 2))[:, top : top + 16, left : left + 24]
    image[:, max(0, y - 4) : y + 4, max(0, x - 6) : x + 6] = 0
    return image


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_matches_reference(memory_format):
    images, uniform = (
        create_normal("images", (32, 3, 16, 24)).contiguous(memory_format=memory_format),
        sample_uniform(32),
    )
    actual = diff_augment(images, uniform)
    torch.testing.assert_close(actual, torch.stack(list(map(augment_reference, images, uniform))))
    assert actual.is_contiguous(memory_format=torch.channels_last)


def test_is_affine_and_twice_differentiable():
    a, b = create_normal("pair", (2, 2, 3, 4, 4)) * 10
    uniform = sample_uniform(2)
    mixed = 3 * diff_augment(a, uniform) - 2 * diff_augment(b, uniform)
    torch.testing.assert_close(diff_augment(3 * a - 2 * b, uniform), mixed)
    a.requires_grad_()
    assert torch.autograd.gradcheck(lambda x: diff_augment(x, uniform), a, fast_mode=True)
    assert torch.autograd.gradgradcheck(lambda x: diff_augment(x, uniform).square(), a, fast_mode=True)


def test_preserves_dtype_without_host_synchronization():
    images = torch.empty(2, 3, 8, 8, dtype=torch.bfloat16, device="meta")
    assert diff_augment(images, torch.empty(2, RANDOM_VALUE_COUNT, device="meta")).dtype == torch.bfloat16


def test_traces_as_one_graph():
    images, uniform = create_normal("images", (2, 3, 8, 8)), sample_uniform(2)
    compiled = torch.compile(diff_augment, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(images, uniform), diff_augment(images, uniform))
