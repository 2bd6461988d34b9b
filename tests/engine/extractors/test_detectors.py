"""The four extractors and their weights. Only dlib's are the published ones; no test downloads from another host."""

import os
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import ImageOps
from scipy.spatial.transform import Rotation

from allaprima.engine.data.demo import load_demo_photo
from allaprima.engine.extractors import faces, head, poses
from allaprima.engine.extractors.base import ExtractorUnavailableError, load_extractor
from bench.extractor_weights import HED_BLOCKS, install_hed_weights, install_keypoint_weights
from bench.portrait import load_portrait
from tests.engine.runs import create_photo

CPU = torch.device("cpu")
PORTRAIT = load_portrait().crop((96, 0, 352, 256))
PORTRAIT_NOSE = (128, 127)


@pytest.fixture(autouse=True)
def hub_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))


@pytest.fixture(scope="module")
def face_extractor():
    if not faces.WEIGHTS.system_path.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Debian's libdlib-data")
    return load_extractor("face-edges", 256, CPU)


def extract_arrays(extractor, *images):
    return [x and np.asarray(x) for x in extractor.extract([extractor.read_photo(image) for image in images])]


def test_missing_library_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "dlib", None)
    monkeypatch.delitem(sys.modules, faces.__name__)
    with pytest.raises(ExtractorUnavailableError, match=r"pip install '\.\[extract\]'"):
        load_extractor("head-pose", 64, CPU)


def test_face_edges_replace_canny_edges_inside_the_face(face_extractor):
    edges, undetected = extract_arrays(face_extractor, PORTRAIT, load_demo_photo("coffee").crop((0, 0, 400, 400)))
    assert undetected is None
    assert edges.shape == (256, 256, 3) and set(np.unique(edges)) == {0, 255}
    (landmarks,) = face_extractor.detect_landmarks(face_extractor.read_photo(PORTRAIT).image)
    points = ((landmarks + 0.5) / 2 - 0.5).round().astype(int)
    assert np.abs(points[30] - PORTRAIT_NOSE).max() < 6
    assert edges[points[:, 1], points[:, 0]].all()
    x, y = (points[2] + points[31]) // 2  # on the cheek
    assert not edges[y - 4 : y + 4, x - 4 : x + 4].any()
    assert edges[200:].mean() > 5  # the suit


def test_head_pose_follows_a_rotated_photo(face_extractor):
    def measure_roll(image):
        rotation = head.fit_head_pose(face_extractor.detect_landmarks(image)[0]).rotation
        return np.degrees(np.arctan2(rotation[1, 0], rotation[0, 0]))

    assert measure_roll(PORTRAIT) - measure_roll(PORTRAIT.rotate(15)) == pytest.approx(15, abs=3)
    extractor = load_extractor("head-pose", 64, CPU)
    image, mirrored = extract_arrays(extractor, PORTRAIT, ImageOps.mirror(PORTRAIT))
    assert image[PORTRAIT_NOSE[1] // 4, PORTRAIT_NOSE[0] // 4].any() and not image[56:].any()
    assert np.abs(image.astype(int) - mirrored[:, ::-1]).mean() < 4


@pytest.mark.parametrize("angles", [(0, 0, 0), (30, 0, 0), (0, -20, 0), (-25, 15, 40)])
def test_head_pose_inverts_the_projection(angles):
    rotation, landmarks = Rotation.from_euler("yxz", angles, degrees=True).as_matrix(), np.zeros((68, 2))
    landmarks[list(head.TEMPLATE)] = 0.4 * np.array(list(head.TEMPLATE.values())) @ rotation[:2].T + (60, 64)
    pose = head.fit_head_pose(landmarks)
    for actual, expected in zip(pose, (rotation, 0.4, (60, 64)), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-9)
    # The white lines cross at the front of the head, between the eyes.
    x, y = (0.4 * rotation[:2] @ (0, 0, -head.SEMI_AXES[2]) + (60, 64)).round().astype(int)
    assert head.draw_heads([pose], (128, 128)).getpixel((x, y)) == (255, 255, 255)


def test_sketches_average_the_side_outputs(monkeypatch):
    state = install_hed_weights(monkeypatch)

    def convolve(x, layer):
        return F.conv2d(x, state[f"{layer}.weight"], state[f"{layer}.bias"], padding="same")

    photos = [create_photo(0, 50, 32), create_photo(1, 50, 32), create_photo(2, 32, 32)]
    for photo, sketch in zip(photos, extract_arrays(load_extractor("sketches", 32, CPU), *photos), strict=True):
        x, logits = torch.from_numpy(np.array(photo)).permute(2, 0, 1)[None] - state["norm"], 0
        for block, (_, depth) in HED_BLOCKS.items():
            for index in range(depth):
                x = convolve(x, f"block{block}.convs.{index}").relu()
            logits += F.interpolate(convolve(x, f"block{block}.projection"), photo.size[::-1], mode="bilinear")
            x = F.max_pool2d(x, 2)
        expected = 255 * (logits[0, 0, :, :, None] / 5).sigmoid().expand(-1, -1, 3)
        assert expected.std() > 5
        np.testing.assert_allclose(sketch, expected, atol=0.51)


def test_skeleton_has_the_layout_and_colors_of_openpose():
    # COCO's order is the nose, then left and right eyes, ears, shoulders, elbows, wrists, hips, knees and ankles.
    rows = [(10, 40), (30, 40), (50, 100), (80, 170), (110, 240), (30, 280), (40, 370), (50, 460)]
    points = [(256, 60), *((256 + sign * dx, y) for dx, y in rows for sign in (1, -1))]
    keypoints, logits = torch.tensor([[(x, y, 1.0) for x, y in points]]), torch.full((1, 17), 9.0)
    logits[0, 15] = 0  # the left ankle is occluded
    image = poses.draw_skeletons({"keypoints": 2 * keypoints, "keypoints_scores": logits}, (1024, 1024), (512, 512))
    expected_colors = {
        (256, 60): (255, 0, 0),  # nose
        (256, 100): (255, 85, 0),  # neck
        (206, 100): (255, 170, 0),  # right shoulder
        (366, 240): (0, 255, 85),  # left wrist
        (206, 460): (0, 170, 255),  # right ankle
        (286, 280): (0, 85, 255),  # left hip
        (286, 40): (255, 0, 85),  # left ear
        (306, 460): (0, 0, 0),  # left ankle
        (191, 135): (153, 102, 0),  # right upper arm
        (291, 325): (0, 102, 153),  # left thigh
        (301, 415): (0, 0, 0),  # left shin
    }
    assert {point: image.getpixel(point) for point in expected_colors} == expected_colors
    assert poses.draw_skeletons({"keypoints": keypoints, "keypoints_scores": 0 * logits}, (512, 512), (64, 64)) is None


def test_poses_run_keypoint_rcnn_from_the_hub_directory(monkeypatch):
    install_keypoint_weights(monkeypatch)
    monkeypatch.setattr(torch.hub, "download_url_to_file", lambda *_, **__: pytest.fail("unexpected download"))
    monkeypatch.setattr(poses, "NETWORK_SIZE", 32)
    extractor, photos = load_extractor("poses", 64, CPU), [create_photo(number, 48, 72) for number in range(2)]
    assert [(x.shape, bool(x.any())) for x in extract_arrays(extractor, *photos)] == [((96, 64, 3), True)] * 2
    extractor.network.roi_heads.box_predictor.cls_score.bias.data[1] = -1e4
    assert extract_arrays(extractor, photos[0]) == [None]
