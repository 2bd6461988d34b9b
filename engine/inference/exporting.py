"""Exports a trained model as one ONNX file."""

import json
import warnings
from collections.abc import Callable
from pathlib import Path
from pkgutil import resolve_name

import torch
from torch import Tensor, nn

from allaprima.engine.errors import UsageError, require_extra
from allaprima.engine.registry import get_model_spec
from allaprima.engine.settings.stored import FORMAT
from allaprima.engine.storage.files import write_atomic
from allaprima.engine.storage.model import load_model

OPSET = 18


class ExportModule(nn.Module):
    def __init__(self, network: nn.Module, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.network, self.function = network, function

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(self.network, *inputs)


def export(run: str | Path, out: str | Path, *, sampled: bool = False) -> dict[str, tuple[int, ...]]:
    """Write the model in float32 at its training size, and return each input's shape without the batch dimension."""
    out = Path(out)
    if out.suffix.lower() != ".onnx" or out.is_dir():
        raise UsageError(f"--out must name a file that ends in .onnx, got {out}; --format hub writes a directory")
    require_extra("onnx", "the ONNX export")
    model = load_model(run)
    translator_class = resolve_name(get_model_spec(model.settings.model).translator)
    function, shapes = translator_class.get_export_signature(model, sampled)
    out.parent.mkdir(parents=True, exist_ok=True)

    # torch.export would specialize a batch size of 0 or 1.
    examples = tuple(torch.zeros(2, *shape, dtype=torch.float32 if shape else torch.int64) for shape in shapes.values())
    batch = torch.export.Dim("batch")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "# The axis name: batch")  # the inputs share this axis by design
        program = torch.onnx.export(
            ExportModule(model.network, function).eval(),
            examples,
            input_names=list(shapes),
            output_names=["image"],
            dynamic_shapes={"inputs": tuple({0: batch} for _ in examples)},
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, which contain local paths
    metadata = {"format": FORMAT, "model": model.settings.model, "step": model.step, **model.dataset_info.to_json()}
    program.model.metadata_props["allaprima"] = json.dumps(metadata)
    write_atomic(out, program.model_proto.SerializeToString())
    return shapes
