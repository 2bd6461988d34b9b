import os

import pytest
import torch

from allaprima.engine.pretrained.state_dicts import DTYPES, load_state_dict_file

pytestmark = pytest.mark.parametrize("zipped", [True, False])


def save(stored, directory, zipped):
    torch.save(stored, directory / "weights.pth", _use_new_zipfile_serialization=zipped)
    return directory / "weights.pth"


def test_all_tensor_types_round_trip(tmp_path, zipped):
    uninterrupted = torch.arange(24.0).view(2, 3, 4)
    stored = {
        "network": torch.nn.BatchNorm2d(3).state_dict(keep_vars=True),
        "views": {"whole": uninterrupted, "part": uninterrupted[1, :, 1:].T, "empty": torch.zeros(0, 2)},
        "dtypes": {name: uninterrupted.to(dtype) for name, dtype in DTYPES.items()},
        "step": 7,
    }
    torch.testing.assert_close(load_state_dict_file(save(stored, tmp_path, zipped)), stored, rtol=0, atol=0)


def test_pickled_code_is_rejected_without_execution(tmp_path, zipped):
    class Code:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(Exception, match="mkdir"):
        load_state_dict_file(save({"weight": Code()}, tmp_path, zipped))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("missing", [1, 400, 404, 408, 500])
def test_truncated_file_is_rejected(tmp_path, zipped, missing):
    path = save({"weight": torch.ones(100)}, tmp_path, zipped)
    path.write_bytes(path.read_bytes()[:-missing])
    with pytest.raises(Exception, match=r"cut short|truncated|Ran out of input|central directory"):
        load_state_dict_file(path)
