"""Draw the input and output features of a CFFT-GAN run's fusion modules, as in the paper's Figure 7."""

import argparse
import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from allaprima.engine.data.files import find_images
from allaprima.engine.errors import UsageError, run_command
from allaprima.engine.inference import load
from allaprima.engine.recipes.cfft.recipe import visualize_content
from allaprima.engine.recipes.cfft.translator import ExemplarTranslator
from allaprima.engine.storage.files import write_atomic
from allaprima.engine.storage.grids import encode_png, to_pil_image

MAX_ROWS = 64
MIN_CELL_SIZE, HEADER_HEIGHT, CELL_GAP = 128, 24, 4
CLIP_STD = 2.5  # standard deviations of a principal component that span half of a color channel


def trace_translation(model: ExemplarTranslator, row: Sequence[Path], exemplar: Path) -> dict[str, Tensor]:
    """Translate one source, and return its images and feature maps as (C, H, W), keyed by column title."""
    calls: list[tuple[Tensor, ...]] = []  # the content input, style input and output of each fusion module
    inputs = model.read(row, square=True)
    with ExitStack() as stack:
        for fusion in model.network.fusions:
            stack.enter_context(fusion.register_forward_hook(lambda _, args, result: calls.append((*args, result))))
        output = next(model.render(inputs, [model.styles(exemplar)]))
    columns = {"Exemplar": model.read_references([exemplar]), "Exemplar feature": calls[0][1]}
    for index, (spec, content, (feature, _, fused)) in enumerate(zip(model.specs, inputs, calls, strict=True)):
        suffix = f" {index + 1}" if len(calls) > 1 else ""
        columns[f"Content{suffix}"] = visualize_content(content, spec.kind)
        columns |= {f"Content feature{suffix}": feature, f"Fused feature{suffix}": fused}
    return {title: tensor[0].float().cpu() for title, tensor in (columns | {"Output": output}).items()}


def project_to_rgb(features: Tensor) -> Tensor:
    """Map (N, C, H, W) to images in [−1, 1] by the first three principal components over all of its positions."""
    tokens = features.movedim(1, 3).flatten(0, 2).double()
    variances, axes = (x[..., -3:].flip(-1) for x in torch.linalg.eigh(tokens.T.cov()))
    axes = axes * axes.sum(0).sign()  # the sign of an eigenvector depends on the solver
    colors = (tokens - tokens.mean(0)) @ axes / (CLIP_STD * variances.clamp(min=1e-12).sqrt())
    return colors.clamp(-1, 1).float().view(len(features), *features.shape[2:], 3).movedim(3, 1)


def compute_columns(model: ExemplarTranslator, rows: Sequence[Sequence[Path]]) -> dict[str, Tensor]:
    """Return the figure's columns as (rows, 3, H, W). Each of `rows` is an exemplar, a source and its conditions."""
    traces = [trace_translation(model, inputs, exemplar) for exemplar, *inputs in rows]
    columns = {title: torch.stack([trace[title] for trace in traces]) for title in traces[0]}
    # The alignment loss puts the encoders' features in one space, so they share a projection. Each output has its own.
    groups = defaultdict(list)
    for title in (title for title in columns if "feature" in title):
        groups[title if title.startswith("Fused") else "inputs"].append(title)
    for titles in groups.values():
        images = project_to_rgb(torch.cat([columns[title] for title in titles]))
        columns |= zip(titles, images.split(len(rows)), strict=True)
    return columns


def draw_figure(columns: dict[str, Tensor], cell_size: int) -> Image.Image:
    stride = cell_size + CELL_GAP
    size = len(columns) * stride - CELL_GAP, HEADER_HEIGHT + len(columns["Output"]) * stride - CELL_GAP
    figure, font = Image.new("RGB", size, "white"), ImageFont.load_default(14)
    for column, (title, images) in enumerate(columns.items()):
        ImageDraw.Draw(figure).text((column * stride + cell_size / 2, HEADER_HEIGHT / 2), title, "black", font, "mm")
        for row, image in enumerate(F.interpolate(images, (cell_size, cell_size))):
            figure.paste(to_pil_image(image), (column * stride, HEADER_HEIGHT + row * stride))
    return figure


def list_rows(path_lists: Sequence[Sequence[Path]]) -> list[tuple[Path, ...]]:
    """Zip the images of each list of files and directories, repeating those that have a single image."""
    columns = [[file for path in paths for file in find_images(path)] for paths in path_lists]
    row_count = max(map(len, columns))
    if row_count > MAX_ROWS or any(len(column) not in (1, row_count) for column in columns):
        raise UsageError(
            f"--reference, --source and each --condition must have one image or the same number, up to {MAX_ROWS}; "
            f"got {', '.join(str(len(column)) for column in columns)}"
        )
    return list(zip(*(column * (row_count // len(column)) for column in columns), strict=True))


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m experiments.features", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("run", metavar="RUN", help="a cfft run directory or model file")
    add("--source", metavar="PATH", type=Path, nargs="+", required=True, help="files or directories; one row each")
    add("--reference", metavar="PATH", type=Path, nargs="+", required=True, help="the exemplars")
    add("--condition", metavar="PATH", type=Path, nargs="+", action="append", default=[], help="once for each stage")
    add("--out", metavar="FILE", type=Path, default=Path("features.png"), help="a new PNG file (default: %(default)s)")
    add("--device", metavar="D", default="auto", help="auto, cpu, cuda or cuda:N (default: auto)")
    options = parser.parse_args(arguments)
    if os.path.lexists(options.out) or options.out.suffix.lower() != ".png":
        raise UsageError(f"--out {options.out} must be a .png file that does not exist")
    rows = list_rows([options.reference, options.source, *options.condition])
    # Rows are translated singly. A full batch would be replayed as a CUDA graph, which calls no hooks.
    model = load(options.run, device=options.device, precision="fp32", batch=2)
    if not isinstance(model, ExemplarTranslator):
        raise UsageError(f"{options.run} is a {model.settings.model} model, which has no fusion module")
    model.check_condition_count(len(options.condition))
    figure = draw_figure(compute_columns(model, rows), max(MIN_CELL_SIZE, model.size))
    options.out.parent.mkdir(parents=True, exist_ok=True)
    write_atomic(options.out, encode_png(figure))
    print(f"Wrote {options.out}.")


if __name__ == "__main__":
    run_command(main)
