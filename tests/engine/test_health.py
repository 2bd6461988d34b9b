import pytest
import torch

from allaprima.engine.data import read_tensor
from allaprima.engine.storage.grids import SampleGrid
from allaprima.engine.training.health import WARMUP_STEPS, check_sample_health
from tests.engine.runs import create_photo

IMAGES = torch.cat([read_tensor(create_photo(index, 64, 64), 64) for index in range(12)])
SOURCES, REFERENCES = IMAGES[:6], IMAGES[6:]


def get_color(images):
    return images.mean((-2, -1), keepdim=True)


SOURCE_LAYOUT, REFERENCE_LAYOUT = (SOURCES - get_color(SOURCES))[:, None], REFERENCES - get_color(REFERENCES)


def get_warnings(outputs, sources=SOURCES, references=REFERENCES, step=WARMUP_STEPS):
    warnings = check_sample_health(SampleGrid(sources, references, outputs.expand(6, 6, 3, 64, 64)), step)["warnings"]
    return {warning.removeprefix("The outputs ").rstrip(".") for warning in warnings}


@pytest.mark.parametrize(
    ("outputs", "expected"),
    [
        (SOURCE_LAYOUT + get_color(REFERENCES), set()),
        (SOURCES[:, None] + 0.02 * get_color(REFERENCES), {"ignore the reference"}),
        (SOURCE_LAYOUT[0] + 0.02 * SOURCE_LAYOUT + get_color(REFERENCES), {"ignore the content"}),
        (SOURCE_LAYOUT + 0.5 * REFERENCE_LAYOUT + get_color(REFERENCES), {"copy the reference's layout"}),
        (REFERENCES, {"copy their reference", "copy the reference's layout", "ignore the content"}),
        (torch.zeros(()), {"are blank", "ignore the content", "ignore the reference"}),
        ((SOURCE_LAYOUT + get_color(REFERENCES)).sign(), {"are saturated"}),
    ],
    ids=range(7),
)
def test_failure_modes_give_their_warnings_after_warmup(outputs, expected):
    assert get_warnings(outputs) == expected
    assert get_warnings(outputs, step=WARMUP_STEPS - 1) == set()


def test_layout_shared_by_all_images_is_not_a_copy():
    sources, references = (0.3 * images + 0.7 * SOURCE_LAYOUT[0] for images in (SOURCES, REFERENCES))
    outputs = (sources - get_color(sources))[:, None] + get_color(references)
    assert get_warnings(outputs, sources, references) == set()


def test_single_source_image_is_not_ignored_content():
    assert get_warnings(SOURCE_LAYOUT[0] + get_color(REFERENCES), SOURCES[:1].expand(6, -1, -1, -1)) == set()
