"""The backbone, the projected discriminator and its losses."""

import pytest
import torch
import torch.nn.functional as F
import torchvision

from allaprima.kernels import dispatch
from allaprima.kernels.autotune import force_candidate
from allaprima.models import projected
from allaprima.models.augment import RANDOM_VALUE_COUNT, diff_augment
from allaprima.models.resnet import IMAGENET_MEAN, IMAGENET_STD, ResNet

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(scope="module")
def reference():
    torch.manual_seed(0)
    network = torchvision.models.resnet18().eval().double().requires_grad_(False)
    for norm in network.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
                tensor.add_(0.2 * torch.rand_like(tensor))
    return network


def test_backbone_equals_torchvision(reference):
    images = torch.rand(2, 3, 64, 64, dtype=torch.float64)
    x = torchvision.transforms.functional.normalize(images, IMAGENET_MEAN, IMAGENET_STD)
    x = reference.maxpool(reference.relu(reference.bn1(reference.conv1(x))))
    expected = [x := getattr(reference, f"layer{index}")(x) for index in range(1, 5)]
    torch.testing.assert_close(ResNet(reference.state_dict(), 4)(2 * images - 1), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(("size", "stage_count"), [(32, 2), (64, 3), (128, 4), (512, 4)])
def test_logit_grids_do_not_depend_on_image_size(reference, size, stage_count):
    assert projected.count_stages(size) == stage_count
    with torch.device("meta"):
        maps = ResNet({k: x.to("meta").float() for k, x in reference.state_dict().items()}, stage_count)(
            torch.empty(2, 3, size, size)
        )
        logits = projected.ProjectedDiscriminator(maps, size, 3)(maps)
    assert [x.shape for x in logits] == [(2, 3, 64), *[(2, 3, 16)] * (stage_count - 1)]


@pytest.mark.parametrize("device", [pytest.param(DEVICE, marks=[pytest.mark.gpu] * (DEVICE == "cuda"))])
def test_triton_backend_equals_float64(monkeypatch, reference, device):
    torch.manual_seed(0)
    backbone, images = ResNet(reference.state_dict(), 2), torch.rand(1, 3, 32, 32, dtype=torch.float64) * 2 - 1
    networks = torch.nn.ModuleList([backbone, projected.ProjectedDiscriminator(backbone(images), 32, 2)])

    def compute_logits_and_gradients(dtype):
        backbone, heads = networks.to(device, dtype, memory_format=torch.channels_last)
        x = images.to(device, dtype, memory_format=torch.channels_last).requires_grad_()
        logits = torch.cat(heads(heads.normalize(backbone(x))), 2)
        return [y.double() for y in (logits, *torch.autograd.grad(logits.square().sum(), [x, *heads.parameters()]))]

    expected = compute_logits_and_gradients(torch.float64)
    monkeypatch.setattr(dispatch, "get_triton_unsupported_reason", lambda *_: "")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    with force_candidate(1):
        results = compute_logits_and_gradients(torch.float32)
    for actual, value in zip(results, expected, strict=True):
        assert (actual - value).norm() <= 1e-3 * value.norm()


def test_hinge_terms_select_domains():
    logits, real_domains, fake_domains = torch.randn(4, 3, 5), torch.tensor([0, 2]), torch.tensor([1, 1])
    expected = {
        "real": F.relu(1 - logits[[0, 1], [0, 2]]).mean(),
        "fake": F.relu(1 + logits[[2, 3], [1, 1]]).mean(),
        "other_domain": F.relu(1 + logits[[0, 0, 1, 1], [1, 2, 0, 1]]).mean(),
    }
    torch.testing.assert_close(projected.compute_discriminator_terms([logits], real_domains, fake_domains), expected)
    torch.testing.assert_close(
        projected.compute_adversarial_loss([logits[2:]] * 2, fake_domains), -logits[2:, 1].mean()
    )


def test_structure_distance_ignores_color_and_sign_but_not_layout():
    torch.manual_seed(0)
    images = F.interpolate(torch.rand(2, 3, 8, 8) * 2 - 1, 64)
    assert projected.compute_structure_distances(0.2 - 0.7 * images.flip(1), images).max() < 0.01
    assert projected.compute_structure_distances(images.roll(4, 3).transpose(2, 3), images).min() > 0.3


def test_moment_loss_measures_mean_and_contrast():
    images = torch.randn(2, 3, 16, 16)
    assert projected.compute_moment_loss(images.flip(3), images) < 1e-6
    assert projected.compute_moment_loss(images + 0.5, images) == pytest.approx(0.25, abs=1e-5)
    assert projected.compute_moment_loss(2 * images, images) > 0.4


def test_image_losses_have_bounded_gradients_on_blank_images():
    images = torch.ones(1, 3, 32, 32, requires_grad=True)
    photo = torch.rand(1, 3, 32, 32)
    (projected.compute_moment_loss(images, photo) + projected.compute_structure_distances(images, photo)).backward()
    assert images.grad.abs().max() < 1


def test_augmentation_without_cutout_keeps_the_center():
    images, uniform = torch.rand(1, 3, 16, 16), torch.full((1, RANDOM_VALUE_COUNT), 0.5)
    torch.testing.assert_close(diff_augment(images, uniform, cutout=False), images)
    assert not diff_augment(images, uniform)[..., 8, 8].any()
