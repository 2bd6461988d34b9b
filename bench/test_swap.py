"""Other libraries' models after `swap`, against the same models before it. The weights are random."""

import copy

import pytest
import torch

from allaprima import kernels
from bench.harness import DEVICE, ON_GPU
from bench.machine import DTYPE
from bench.operators import BATCH_SIZE, MODES, create_calls, randn

MODEL_DTYPE = DTYPE if ON_GPU else torch.float32  # what these models usually run in
IMAGE_SIZE = 256 if ON_GPU else 64


class Autoencoder(torch.nn.Module):
    """Stable Diffusion's autoencoder, at half its width on a CPU."""

    def __init__(self):
        super().__init__()
        self.model = pytest.importorskip("diffusers").AutoencoderKL(
            down_block_types=["DownEncoderBlock2D"] * 4,
            up_block_types=["UpDecoderBlock2D"] * 4,
            block_out_channels=[channels // (1 if ON_GPU else 2) for channels in (128, 256, 512, 512)],
            layers_per_block=2,
        )
        for name, parameter in self.named_parameters():
            if name.endswith("to_k.bias"):  # its gradient is only rounding error, which cannot be compared
                parameter.requires_grad_(False)

    def forward(self, x):
        return self.model(x).sample


def create_swin():
    return pytest.importorskip("timm").create_model("swin_tiny_patch4_window7_224", drop_path_rate=0.0)


MODELS = {
    "autoencoder": (Autoencoder, (BATCH_SIZE, 3, IMAGE_SIZE, IMAGE_SIZE)),
    "swin_tiny": (create_swin, (64 if ON_GPU else 2, 3, 224, 224)),
}


@pytest.mark.parametrize("contender", ["engine", "torch"])
@pytest.mark.parametrize("mode", [*MODES[:2], pytest.param("compiled-both", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("name", "layout"),
    [("autoencoder", "last"), pytest.param("autoencoder", "first", marks=pytest.mark.slow), ("swin_tiny", "last")],
)
def test_swap(run_benchmark, name, layout, mode, contender):
    create_model, shape = MODELS[name]

    def build_calls():
        memory_format = torch.channels_last if layout == "last" else torch.contiguous_format
        original = create_model().to(DEVICE, MODEL_DTYPE, memory_format=memory_format).eval()
        swapped = copy.deepcopy(original)
        assert kernels.nn.swap(swapped).swapped
        inputs = [randn(*shape, dtype=MODEL_DTYPE, channels_last=layout == "last")]
        return create_calls(mode, {"engine": swapped, "torch": original}, inputs)

    run_benchmark(f"swap-{name}-{layout}-{mode}", contender, build_calls, tolerance=0.1 if ON_GPU else 1e-3, seconds=1)
