"""The translator base class. A source is encoded once, and its code is decoded once for each style."""

import copy
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import batched, pairwise
from typing import Any, ClassVar, Literal, get_args

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from allaprima import kernels
from allaprima.engine.data import ContentSpec, read_image
from allaprima.engine.data.masks import read_mask
from allaprima.engine.errors import UsageError
from allaprima.engine.inference.inputs import PHOTO, ImageInput, ImageInputs, read_input, read_inputs, to_list
from allaprima.engine.inference.upsampling import upsample_guided
from allaprima.engine.runtime.device import Runtime
from allaprima.engine.runtime.graphs import CudaGraphRunner
from allaprima.engine.storage.grids import SampleGrid, to_pil_image, to_uint8
from allaprima.engine.storage.model import StoredModel

MAX_GRID_PIXELS = 150_000_000

OutputSize = Literal["model", "source"]
ExportSignature = tuple[Callable[..., Tensor], dict[str, tuple[int, ...]]]


class Translator(ABC):
    """A trained model on its device. Tensors are (N, C, H, W), and images are in [−1, 1]."""

    OPERATORS: ClassVar[frozenset[str]] = frozenset()  # the operators to self-check on a GPU
    network: Any
    specs: Sequence[ContentSpec] = (PHOTO,)  # of the source, then of each additional condition
    size_multiple = 1  # the network's input height and width must be multiples of this

    def __init__(self, model: StoredModel, runtime: Runtime, batch: int | None = None) -> None:
        if batch is not None and batch < 1:
            raise UsageError(f"batch must be at least 1, got {batch}")
        self.settings, self.size, self.step = model.settings, model.settings.size, model.step
        self.runtime, self.device = runtime, runtime.device
        # A CPU is fastest while the feature maps fit its caches, and a GPU needs 8× as many pixels to be saturated.
        pixel_count = 2**21 if self.device.type == "cuda" else 2**18
        self.batch = batch or min(max(pixel_count // self.size**2, 1), 64)
        self.network = _copy_for_inference(model.network, runtime)
        self._compiled: dict[str, tuple[torch.Size, Callable[..., Any], CudaGraphRunner]] = {}
        self._graph_lock = threading.Lock()
        if self.device.type == "cuda":
            kernels.self_check(self.device, dtypes=[runtime.dtype], operators=self.OPERATORS)

    def translate(
        self,
        source: ImageInputs,
        reference: ImageInputs | None = None,
        *,
        domain: str | None = None,
        seed: int = 0,
        conditions: Sequence[ImageInputs] = (),
        output_size: OutputSize = "model",
    ) -> Any:
        """Translate in the style of one reference, of one reference per source, or of a sample from `domain`.

        A path or a PIL image returns a PIL image, a tensor a float32 tensor on the model's device, and a list a list.
        Outputs have their source's aspect ratio, with the shorter side at the model's size, or their source's size if
        `output_size` is "source".
        """
        check_output_size(output_size)
        rows = self._zip_inputs(source, conditions)
        styles = self.styles(reference, domain=domain, seed=seed)
        if len(styles) not in (1, len(rows)):
            raise UsageError(f"expected 1 or {len(rows)} references for {len(rows)} sources, got {len(styles)}")
        row_styles = styles.expand(len(rows), *styles.shape[1:]).unbind()
        outputs: list[Any] = [None] * len(rows)
        for batch in batched(enumerate(rows), self.batch):
            for indices, inputs in group_by_shape({index: self.read(row) for index, row in batch}):
                # Indexing a tensor with a list would copy the list to the device and synchronize.
                images = next(self.render(inputs, [torch.stack([row_styles[index] for index in indices])]))
                for index, image in zip(indices, images, strict=True):
                    is_tensor = isinstance(rows[index][0], Tensor)
                    if output_size == "source":
                        guide = self.read_guide(rows[index][0])
                        image = upsample_guided(image, guide, torch.float32 if is_tensor else torch.uint8)
                    outputs[index] = image if is_tensor else to_pil_image(image)
        if isinstance(source, Tensor) and source.ndim == 4:
            return torch.stack(outputs)
        return outputs if isinstance(source, Sequence) and not isinstance(source, str) else outputs[0]

    def grid(
        self,
        sources: ImageInputs,
        references: ImageInputs | None = None,
        *,
        domain: str | None = None,
        count: int = 1,
        seed: int = 0,
        between: int = 0,
        conditions: Sequence[ImageInputs] = (),
    ) -> Image.Image:
        """Return a grid of center crops, with a row per source and a column per reference or per sampled style.

        `count` is the number of sampled styles, and `between` the number of interpolated columns between two styles.
        """
        rows = self._zip_inputs(sources, conditions)
        style_count = count if references is None else len(to_list(references))
        if between < 0 or (between and style_count < 2):
            raise UsageError("an interpolation needs two or more references or sampled styles, and steps between them")
        column_count = style_count + (style_count - 1) * between
        if (len(rows) + 1) * (column_count + 1) * self.size**2 > MAX_GRID_PIXELS:
            raise UsageError(f"a grid of {len(rows)}×{column_count} exceeds the limit of {MAX_GRID_PIXELS:,} pixels")
        columns = interpolate_styles(self.styles(references, domain=domain, count=count, seed=seed).split(1), between)
        header = torch.ones(column_count, 3, self.size, self.size)
        if references is not None:
            header[:: between + 1] = self.read_references(to_list(references)).cpu()
        previews, outputs = [], []
        for batch in batched(rows, self.batch):
            inputs = [torch.cat(x) for x in zip(*(self.read(row, square=True) for row in batch), strict=True)]
            previews.append(self.visualize_source(inputs[0]).cpu())
            outputs.append(torch.stack([x.cpu() for x in self.render(inputs, columns)], 1))
        return SampleGrid(torch.cat(previews), header, torch.cat(outputs)).to_image()

    @torch.no_grad()
    def styles(
        self, references: ImageInputs | None = None, *, domain: str | None = None, count: int = 1, seed: int = 0
    ) -> Tensor:
        """Return the style codes of `references`, or else `count` sampled ones, as rows for `render`."""
        if references is None:
            if count < 1:
                raise UsageError(f"count must be at least 1, got {count}")
            return self.sample_styles(domain, count, seed)
        if not (images := to_list(references)):
            raise UsageError("the list of references is empty")
        inputs = ((self.read_references(x), self.get_labels(x, domain)) for x in batched(images, self.batch))
        styles = [self._run_pass(self.encode_style, batch.shape, batch, *labels) for batch, labels in inputs]
        return torch.cat(styles).to(self.runtime.weight_dtype)

    def render(self, inputs: Sequence[Tensor], styles: Sequence[Tensor]) -> Iterator[Tensor]:
        """Encode one batch from `read`, and yield its translation for each of `styles`, which have 1 or N rows."""
        batch_size, _, height, width = inputs[0].shape
        # Padding and then cropping keeps every pixel aligned, which resizing would not.
        padding = (0, -width % self.size_multiple, 0, -height % self.size_multiple)
        padded = [F.pad(x, padding, "reflect") if any(padding) else x for x in inputs]
        padded = [x.to(self.device, self.runtime.weight_dtype, memory_format=torch.channels_last) for x in padded]
        code = self._run_pass(self.encode, padded[0].shape, padded)
        for style in styles:
            rows = style.expand(batch_size, *style.shape[1:]).contiguous()
            yield self._run_pass(self.decode, padded[0].shape, code, rows)[:, :, :height, :width]

    def read(self, row: Sequence[ImageInput], square: bool = False) -> list[Tensor]:
        """Read a source and its conditions, each as a batch of one. `square` takes center crops."""
        return read_inputs(self.specs, row, self.size, self.device, square)

    def read_guide(self, source: ImageInput) -> Tensor:
        """Read a source at its own size as RGB, (3, H, W), for guided upsampling. A mask's classes become colors."""
        spec = self.specs[0]
        if isinstance(source, Tensor):
            is_rgb = spec.kind != "mask" and len(source) == 3
            return source.detach() if is_rgb else self.visualize_source(source.detach()[None].float())[0]
        image = read_image(source)
        if spec.kind == "mask":
            colors = self.visualize_source(torch.eye(len(spec.classes), spec.channel_count)[:, :, None, None])
            image = Image.fromarray(read_mask(spec.classes, source, (image.height, image.width)))
            image.putpalette(to_uint8(colors).flatten().tolist())
            image = image.convert("RGB")
        return torch.from_numpy(np.array(image)).permute(2, 0, 1)

    def read_references(self, images: Sequence[ImageInput]) -> Tensor:
        """Read the center crops of `images` at the model's size."""
        batch = torch.cat([read_input(PHOTO, image, self.size, self.device) for image in images])
        return batch.to(self.runtime.weight_dtype, memory_format=torch.channels_last)

    def disable_extraction(self) -> None:
        """Read sources and conditions as drawings of the content, instead of extracting it from photos."""
        raise UsageError(f"a {self.settings.model} model reads its sources as they are, so --drawn does not apply")

    def enable_compilation(self) -> None:
        """Compile the passes that have not run yet."""
        self.runtime = replace(self.runtime, compiles=True)

    def check_condition_count(self, count: int) -> None:
        if count != len(self.specs) - 1:
            raise UsageError(f"this model takes {len(self.specs) - 1} conditions besides the source, got {count}")

    @abstractmethod
    def encode_style(self, images: Tensor, *labels: Tensor) -> Tensor:
        """Return the style code of each reference image. `labels` come from `get_labels`."""

    @abstractmethod
    def encode(self, inputs: Sequence[Tensor]) -> Any:
        """Return the style-independent code of a source and its conditions."""

    @abstractmethod
    def decode(self, code: Any, style: Tensor) -> Tensor:
        """Return images in [−1, 1], in `runtime.weight_dtype`."""

    def sample_styles(self, domain: str | None, count: int, seed: int) -> Tensor:
        raise UsageError(f"a {self.settings.model} model has no domains to sample styles from; pass --reference")

    def get_labels(self, references: Sequence[ImageInput], domain: str | None) -> list[Tensor]:
        if domain is not None:
            raise UsageError(f"a {self.settings.model} model has no domains, got {domain!r}; pass only --reference")
        return []

    def visualize_source(self, source: Tensor) -> Tensor:
        """Return a batch of sources as RGB images."""
        return source

    @staticmethod
    def get_export_signature(model: StoredModel, sampled: bool) -> ExportSignature:
        """Return `function(network, *inputs)` for ONNX, and the inputs' shapes per sample, where () is an int64."""
        raise UsageError(f"a {model.settings.model} model cannot be exported")

    def _zip_inputs(self, source: ImageInputs, conditions: Sequence[ImageInputs]) -> list[tuple[ImageInput, ...]]:
        self.check_condition_count(len(conditions))
        sources, columns = to_list(source), [to_list(condition) for condition in conditions]
        if not sources:
            raise UsageError("the list of sources is empty")
        if any(len(column) not in (1, len(sources)) for column in columns):
            raise UsageError(f"expected 1 or {len(sources)} images of each condition for {len(sources)} sources")
        return list(zip(sources, *(column * (len(sources) // len(column)) for column in columns), strict=True))

    def _run_pass(self, function: Callable[..., Any], shape: torch.Size, *arguments: Any) -> Any:
        """Call `function`. Only full batches of the first shape are compiled or replayed as a CUDA graph."""
        # The static inputs and compiled code outlive this call, so they must not depend on the caller's inference mode.
        with torch.inference_mode(False), torch.no_grad(), self.runtime.autocast():
            if (self.runtime.compiles or self.device.type == "cuda") and shape[0] == self.batch:
                if function.__name__ not in self._compiled:
                    kernels.precompile(partial(function, *arguments), self.device)
                    compiled = function
                    if self.runtime.compiles:
                        from torch._inductor import config

                        # Freezing makes the weights constants, which Inductor folds and reorders once.
                        compiled = config.patch(freezing=True)(self.runtime.compile(function))
                    graphs = CudaGraphRunner(self.device, self.settings.cuda_graphs)
                    self._compiled[function.__name__] = shape, compiled, graphs
                compiled_shape, compiled, graphs = self._compiled[function.__name__]
                if shape == compiled_shape:
                    with self._graph_lock:  # all threads share a graph's input and output buffers
                        result = graphs.run("pass", partial(compiled, *graphs.set_inputs(arguments)))
                        return tree_map(Tensor.clone, result) if graphs.enabled else result
            return function(*arguments)


def check_output_size(output_size: str) -> None:
    if output_size not in get_args(OutputSize):
        raise UsageError(f"output_size must be 'model' or 'source', got {output_size!r}")


def interpolate_styles(styles: Sequence[Tensor], between: int) -> list[Tensor]:
    """Return `styles` with `between` linearly interpolated styles inserted between each two."""
    return [a.lerp(b, k / (between + 1)) for a, b in pairwise(styles) for k in range(between + 1)] + [styles[-1]]


def group_by_shape(rows: Mapping[int, Sequence[Tensor]]) -> Iterator[tuple[list[int], list[Tensor]]]:
    """Concatenate the results of `Translator.read` that have equal shapes. Yield each batch with its keys in `rows`."""
    for shape in dict.fromkeys(row[0].shape for row in rows.values()):
        indices = [index for index, row in rows.items() if row[0].shape == shape]
        columns = zip(*(rows[index] for index in indices), strict=True)
        yield indices, [torch.cat(column) if len(column) > 1 else column[0] for column in columns]


def _copy_for_inference(network: nn.Module, runtime: Runtime) -> nn.Module:
    """Return a channels-last copy on the device, with weights in the compute dtype so that no call casts them."""
    replacements: dict[int, Any] = {}
    for module in network.modules():
        for parameter in module.parameters(recurse=False):
            dtype = runtime.dtype if parameter.ndim == 4 or isinstance(module, nn.Linear) else runtime.weight_dtype
            memory_format = torch.channels_last if parameter.ndim == 4 else torch.preserve_format
            value = parameter.detach().to(runtime.device, dtype, memory_format=memory_format)
            replacements[id(parameter)] = nn.Parameter(value, requires_grad=False)
    return copy.deepcopy(network, replacements).to(runtime.device).eval()
