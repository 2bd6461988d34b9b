import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from allaprima.engine.errors import UsageError
from allaprima.engine.pretrained.vgg import load_vgg_weights
from allaprima.engine.recipes.cfft.recipe import CfftRecipe, ContentInfo, create_layout
from allaprima.engine.settings import resolve_settings, validate_settings
from allaprima.engine.settings.flags import parse_settings
from allaprima.models.cfft import Layout

EDGES = ContentInfo(content=[{"kind": "edges"}])


@pytest.mark.parametrize("preset", ["deepfashion", "celeba-hq", "metfaces", "afhq", "ade20k"])
def test_presets_have_the_values_of_the_paper(tmp_path, preset):
    settings = resolve_settings(model="cfft", data=tmp_path, preset=preset)
    assert create_layout(settings, EDGES) == Layout(
        256 if preset == "ade20k" else 512, color_input=True, color_skip=True
    )
    terms = ("align", "match", "perceptual", "contextual", "adversarial", "colour", "discriminator_match")
    assert [getattr(settings, f"{term}_weight") for term in terms] == [10, 10, 0.001, 10, 10, 0, 0]
    assert (settings.learning_rate, settings.discriminator_learning_rate, settings.vgg) == (1e-4, 4e-4, "vgg19")


@pytest.mark.parametrize(
    ("flags", "count"),
    [
        ("", 2_616_896),
        ("--fusion no-hiformer", 1_374_656),
        ("--features 32", 2_223_680),
        ("--hiformer 1x3 4x3 16x3 4x3 1x3", 2_616_896),
    ],
)
def test_ablation_flags_set_parameter_counts(tmp_path, flags, count):
    settings = parse_settings(["--model", "cfft", "--data", str(tmp_path), *flags.split()])
    with torch.device("meta"):
        model = CfftRecipe.build_network(validate_settings(settings.dump_fixed()), EDGES)
    assert sum(parameter.numel() for parameter in model.fusions.parameters()) == count


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"size": 32}, "from 64 to 1024"),
        ({"features": 48}, "64 or 32"),
        ({"hiformer": ["2x2"]}, "'2x2' is not WINDOWSxLAYERS"),
        ({"hiformer": ["1024x1"], "size": 64}, "1024 windows, but this size gives 256 tokens"),
    ],
)
def test_invalid_settings_raise_usage_error(values, message):
    with pytest.raises(UsageError, match=message):
        resolve_settings(model="cfft", **values)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--preset deepfashion", ("poses",)),
        ("--preset celeba-hq", ("face-edges",)),
        ("--preset metfaces", ("sketches",)),
        ("--preset afhq", ("sketches",)),
        ("--preset afhq --conditions sketches", ()),
        ("--preset afhq --requires nothing", ()),
        ("--preset celeba-hq --extractors head-pose", ("face-edges", "head-pose")),
        ("--preset celeba-hq --extractors head-pose face-edges", ("head-pose", "face-edges")),
        ("--preset celeba-hq --conditions edges --extractors head-pose", ("head-pose",)),
    ],
)
def test_presets_extract_missing_content(tmp_path, flags, expected):
    assert parse_settings(["--model=cfft", f"--data={tmp_path}", *flags.split()]).active_extractors == expected


@pytest.mark.parametrize("values", [{"preset": "ade20k"}, {"mask_ignore": 0}])
def test_mask_settings_require_masks(tmp_path, values):
    with pytest.raises(UsageError, match=r"masks[:;] pass --masks"):
        CfftRecipe.scan_dataset(resolve_settings(model="cfft", data=tmp_path, **values), tmp_path)


def test_vgg_is_identified_by_weight_hash(tmp_path):
    (tmp_path / "photos").mkdir()
    Image.new("RGB", (64, 64)).save(tmp_path / "photos" / "a.png")
    weights = load_vgg_weights("vgg16")
    save_file(weights, tmp_path / "same.safetensors")
    save_file(weights | {"features.0.bias": torch.zeros(64)}, tmp_path / "other.safetensors")
    photos = tmp_path / "photos"
    hub, same, other = (
        CfftRecipe.scan_dataset(resolve_settings(model="cfft", data=photos, vgg=vgg), photos)[1]
        for vgg in ("vgg16", tmp_path / "same.safetensors", tmp_path / "other.safetensors")
    )
    assert hub == same != other


def test_demo_exemplars_are_other_crops_of_the_same_photograph(tmp_path):
    settings = resolve_settings(model="cfft")
    CfftRecipe.write_demo(settings, tmp_path)
    data, _ = CfftRecipe.scan_dataset(settings, tmp_path)
    assert len(data.paired_files) == data.count_images("train") + data.count_images("val")
    assert all(
        {partner.parent for partner in partners} == {photo.parent} for photo, partners in data.paired_files.items()
    )
