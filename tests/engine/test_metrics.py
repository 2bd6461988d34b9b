import itertools
import math

import lpips
import numpy as np
import pytest
import scipy.ndimage
import torch
import torch.nn.functional as F
import torchvision
from cleanfid.fid import kernel_distance as reference_kid
from PIL import Image
from torchmetrics.image.fid import FrechetInceptionDistance
from torchvision.transforms.functional import normalize, pil_to_tensor, to_tensor

from allaprima.engine.data.demo import load_demo_photo
from allaprima.engine.errors import UsageError
from allaprima.engine.metrics import similarity, swd
from allaprima.engine.metrics.cache import get_cached_features
from allaprima.engine.metrics.distances import compute_fid, compute_kid
from allaprima.engine.metrics.leakage import compute_leakage
from allaprima.engine.pretrained import metric_networks as networks
from allaprima.engine.pretrained.vgg import load_vgg
from allaprima.engine.pretrained.weights import MissingWeightsError
from tests.seeded import create_normal, create_weight


def sample_crops(count, seed=0, size=64):
    random = np.random.default_rng(seed)
    photos = [np.asarray(load_demo_photo(name)) for name in ("chelsea", "coffee")]
    corners = random.integers(0, 300 - 2 * size, (count, 2))
    crops = [photos[i % 2][y : y + 2 * size : 2, x : x + 2 * size : 2] for i, (y, x) in enumerate(corners)]
    return torch.from_numpy(np.stack(crops)).permute(0, 3, 1, 2)


def add_noise(images):
    """Return copies of `images` with increasing noise."""
    return [(images + level * create_normal("noise", images.shape)).clamp(0, 255).byte() for level in (2, 12, 60)]


def is_increasing(values):
    return all(float(low) < float(high) for low, high in itertools.pairwise(values))


def test_is_increasing_rejects_equal_tensors_and_nan():
    assert is_increasing([torch.tensor(1.0), torch.tensor(2.0)])
    assert not is_increasing([torch.tensor(1.0), torch.tensor(1.0)]) and not is_increasing([1.0, math.nan])


@pytest.mark.parametrize("counts", [(300, 200), (5, 9)])
def test_fid_matches_torchmetrics(counts):
    real, generated = (
        create_normal("real", (counts[0], 24)),
        create_normal("made", (counts[1], 24)) @ create_weight("mix", (24, 24)) + 0.3,
    )
    features = torch.nn.Identity()
    features.num_features = 24
    reference_metric = FrechetInceptionDistance(features)
    reference_metric.update(real, real=True)
    reference_metric.update(generated, real=False)
    expected = float(reference_metric.compute())
    assert compute_fid(real, generated) == pytest.approx(expected, rel=1e-6)
    assert compute_fid(real, real) == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize(("count", "tolerance"), [(40, 1e-9), (90, 0.03)])
def test_kid_matches_clean_fid(count, tolerance):
    real, generated = create_normal("real", (40, 24)), create_normal("made", (count, 24)) + 0.7
    np.random.seed(0)
    expected = reference_kid(real.numpy(), generated.numpy())
    assert compute_kid(real, generated) == pytest.approx(expected, rel=tolerance)


@pytest.mark.parametrize("distance", [compute_fid, compute_kid])
def test_single_image_raises_usage_error(distance):
    with pytest.raises(UsageError, match="at least 2 images per set, got 1"):
        distance(torch.ones(1, 4), torch.ones(5, 4))


def test_fid_and_kid_increase_with_noise():
    inception, images = networks.load_inception("torchvision"), sample_crops(3)
    real, noisy = inception(images), [inception(x) for x in add_noise(images)]
    assert real.shape == (3, 2048)
    assert is_increasing([compute_fid(real, x) for x in noisy])
    assert is_increasing([compute_kid(real, x) for x in noisy])


@pytest.mark.parametrize("size", [64, 512])
def test_torchvision_inception_input_matches_pillow_resize(size):
    inception = networks.TorchvisionInception()
    inception.backbone = torch.nn.Identity()
    image = load_demo_photo("chelsea").resize((size, size))
    resized = to_tensor(image.resize((299, 299), Image.Resampling.BILINEAR))
    expected = normalize(resized, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    error = (inception(pil_to_tensor(image)[None])[0] - expected).abs()
    assert error.max() < 0.02 and (error > 1e-5).float().mean() < 0.002  # rounding ties differ by one 8-bit level


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("backbone", ["alex", "vgg"])
def test_lpips_matches_reference_package(backbone, monkeypatch, tmp_path):
    def write_random_weights(_, path):
        with torch.device("meta"):
            shapes = torchvision.models.AlexNet().features.state_dict(prefix="features.")
        torch.save({name: create_weight(name, value.shape).float() for name, value in shapes.items()}, path)

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(torch.hub, "download_url_to_file", write_random_weights)
    actual_model = networks.Lpips(backbone)
    with torch.device("meta"):  # skips initializing a classifier that is never used
        reference_model = lpips.LPIPS(net=backbone, pnet_rand=True, pretrained=False, verbose=False)
    heads = torch.load(f"{lpips.__path__[0]}/weights/v0.1/{backbone}.pth", map_location="cpu", weights_only=False)
    reference_model.load_state_dict(heads, strict=False, assign=True)
    reference_model.net.load_state_dict(
        dict(zip(reference_model.net.state_dict(), actual_model.features.parameters(), strict=True)), assign=True
    )
    reference_model.scaling_layer = lpips.ScalingLayer()

    images = sample_crops(3, size=48)
    first, second = images[[0, 0, 1]], images[[1, 2, 2]]
    with torch.no_grad():
        expected = reference_model(first / 127.5 - 1, second / 127.5 - 1).flatten()
        torch.testing.assert_close(actual_model.compute_distance(first, second), expected, rtol=1e-4, atol=0)
        torch.testing.assert_close(actual_model.compute_diversity(images), expected.mean(), rtol=1e-4, atol=0)
        assert is_increasing([actual_model.compute_distance(images, x).mean() for x in add_noise(images)])


@pytest.mark.parametrize(
    ("load", "name", "flag"),
    [(networks.load_lpips, "alex", "--lpips vgg"), (networks.load_inception, "pytorch-fid", "--inception torchvision")],
)
def test_missing_weights_raise_without_fallback(load, name, flag, raise_connection_error):
    with pytest.raises(MissingWeightsError, match=r"Failed to load pretrained weights.*checkpoints$") as raised:
        load.__wrapped__(name)
    assert flag in raised.value.flag_hint


@pytest.fixture
def raise_connection_error(monkeypatch, tmp_path):
    def fail_download(*_, **__):
        raise OSError("no route")

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(torch.hub, "download_url_to_file", fail_download)


def test_standard_inception_loads_from_hub_directory(raise_connection_error, monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        weights = {}
        patch.setattr(torch.nn.Module, "load_state_dict", lambda module, _: weights.update(module.state_dict()))
        patch.setattr("pytorch_fid.inception.load_state_dict_from_url", lambda *_, **__: None)
        expected = networks.InceptionV3().eval()(sample_crops(1) / 255)[0].flatten(1)
    (tmp_path / "hub" / "checkpoints").mkdir(parents=True)
    torch.save(weights, tmp_path / "hub" / "checkpoints" / networks.FID_WEIGHTS_URL.rpartition("/")[2])
    torch.testing.assert_close(networks.load_inception.__wrapped__("pytorch-fid")(sample_crops(1)), expected)


def test_sliced_wasserstein_of_known_distributions():
    x, y = create_normal("x", (4000, 3)).float(), create_normal("y", (4000, 3)).float()
    # A coordinate of a uniform direction in three dimensions is uniform on [−1, 1], so a shift counts half.
    assert swd.compute_sliced_wasserstein(x, x + torch.tensor([0.0, 2.0, 0.0])) == pytest.approx(1, rel=0.06)
    # Every projection is normal, and N(0, 1) and N(0, 3²) are (3 − 1)·E|z| apart.
    assert swd.compute_sliced_wasserstein(x, 3 * y) == pytest.approx(2 * math.sqrt(2 / math.pi), rel=0.03)


def test_laplacian_pyramid_matches_scipy():
    def blur(x):
        taps = np.array([1, 4, 6, 4, 1]) / 16
        return scipy.ndimage.convolve(x, np.outer(taps, taps)[None, None], mode="mirror")

    images = sample_crops(2).double()
    zero_stuffed = np.zeros(images.shape)
    zero_stuffed[..., ::2, ::2] = blur(images.numpy())[..., ::2, ::2]
    levels = swd.build_laplacian_pyramid(images)
    assert [level.shape[-1] for level in levels] == [64, 32, 16]
    np.testing.assert_allclose(levels[0], images.numpy() - 4 * blur(zero_stuffed), atol=1e-10)


def test_swd_increases_with_noise():
    def sample_patches(images):
        return swd.sample_patches(images, torch.Generator().manual_seed(0))

    images = sample_crops(6)
    assert sample_patches(images).shape == (6 * 128, 3, 3, 7, 7)
    assert is_increasing(
        [swd.compute_swd(sample_patches(images), sample_patches(x)) for x in (images, *add_noise(images))]
    )


def test_semantic_consistency_is_the_area_weighted_cosine_of_region_means():
    output, photo = (create_normal(name, (1, 5, 4, 4)).float() + 0.2 for name in ("output", "photo"))
    labels = (create_normal("labels", (1, 8, 8)) > 0.5).long()
    expected = 0
    for region in (labels[0] == 0, labels[0] == 1):
        means = [F.interpolate(x, scale_factor=2)[0][:, region].mean(1) for x in (output, photo)]
        expected += region.float().mean() * F.cosine_similarity(*means, dim=0)
    features = [dict.fromkeys(similarity.SEMANTIC_LAYERS, x) for x in (output, photo)]
    masks_with_empty_class = F.one_hot(labels, 3).permute(0, 3, 1, 2)
    torch.testing.assert_close(similarity.compute_semantic_score(*features, masks_with_empty_class)[0], expected)


def test_style_similarity_averages_cosines_of_channel_means():
    def build_features(*means):
        offset = torch.tensor([[[[5.0, -5.0]], [[-2.0, 2.0]]]])  # zero mean over positions
        return {layer: torch.tensor(mean).view(1, 2, 1, 1) + offset for layer, mean in zip(layers, means, strict=True)}

    layers = ("relu1_2", "relu2_2")
    actual = similarity.compute_style_score(
        build_features([3.0, 4.0], [1.0, 0.0]), build_features([4.0, 3.0], [0.0, 2.0])
    )
    assert actual.item() == pytest.approx((24 / 25 + 0) / 2)


def test_patch_distance_is_scaled_mean_over_standardized_levels():
    real = create_normal("patches", (64, 2, 3, 7, 7)).float()
    generated = torch.stack([3 * real[:, 0] + 5, real[:, 1].square()], 1)  # level 0 is equal after standardization
    standardized = [F.batch_norm(x[:, 1], None, None, training=True, eps=1e-12).flatten(1) for x in (real, generated)]
    assert swd.compute_swd(real, generated) == pytest.approx(
        500 * swd.compute_sliced_wasserstein(*standardized), rel=1e-3
    )


def test_vgg_similarities_decrease_with_noise():
    vgg, images = load_vgg("vgg16"), sample_crops(2)
    real, *noisy = (similarity.extract_vgg_features(vgg, x, size=64) for x in (images, *add_noise(images)))
    full_mask = torch.ones(2, 1, 64, 64)
    assert is_increasing([-similarity.compute_semantic_score(x, real, full_mask).mean() for x in (real, *noisy)])
    assert is_increasing([-similarity.compute_style_score(x, real).mean() for x in (real, *noisy)])


def match_color_statistics(band, target):
    """Return `band` with the mean and the color covariance of `target`."""

    def covariance_power(x, power):
        values, vectors = torch.linalg.eigh(x[0].flatten(1).cov())
        return vectors * values.clamp(min=1e-4) ** power @ vectors.T

    centered = band - band.mean((2, 3), True)
    return torch.einsum(
        "oc,nchw->nohw", covariance_power(target, 0.5) @ covariance_power(band, -0.5), centered
    ) + target.mean((2, 3), True)


def transfer_statistics(source, reference):
    """Return `source` with the statistics of `reference` in each pyramid band."""
    result, target_bands = source[None].float(), swd.build_laplacian_pyramid(reference[None].float(), 8)
    for _ in range(4):  # bands overlap, so matching one changes the adjacent bands
        bands = zip(swd.build_laplacian_pyramid(result, 8), target_bands, strict=True)
        corrections = (match_color_statistics(band, target) - band for band, target in bands)
        result = result + sum(F.interpolate(band, source.shape[1:], mode="bicubic") for band in corrections)
    return result[0].clamp(0, 255).byte()


def score_translator(translate):
    sources, references = sample_crops(6, seed=1), sample_crops(5, seed=2)
    return compute_leakage(
        sources, references, torch.stack([torch.stack([translate(s, r) for r in references]) for s in sources])
    )


def test_leakage_is_low_only_for_ideal_translator():
    assert score_translator(lambda source, _: source) == pytest.approx((1, 1, 1))
    assert score_translator(lambda _, reference: reference) == pytest.approx((1, 0, 0), abs=1e-6)
    assert score_translator(lambda source, _: torch.zeros_like(source)) == pytest.approx((1, 1, 0))
    ideal = score_translator(transfer_statistics)
    assert ideal.source_share < 0.2 and ideal.structure > 0.8 and ideal.leakage < 0.35
    half_blend = score_translator(lambda source, reference: transfer_statistics(source, reference) // 2 + source // 2)
    assert ideal.source_share + 0.2 < half_blend.source_share < 0.9
    assert half_blend.leakage == pytest.approx(1 - (1 - half_blend.source_share) * half_blend.structure)


def test_real_features_are_cached_by_files_and_protocol(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    file = tmp_path / "photo.png"
    file.write_bytes(b"one")
    calls = iter(range(10))

    def get_features(protocol):
        return int(get_cached_features([file], protocol, lambda: torch.tensor([next(calls)])))

    assert [get_features("a"), get_features("a"), get_features("b"), get_features("a")] == [0, 0, 1, 0]
    file.write_bytes(b"other")
    assert get_features("a") == 2
    for entry in (tmp_path / "cache").rglob("*.safetensors"):
        entry.write_bytes(b"corrupt")
    assert [get_features("a"), get_features("a")] == [3, 3]
