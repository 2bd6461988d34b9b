"""The work of one `translate` command. Every output path is checked before the first file is written."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import KW_ONLY, dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from tqdm import tqdm

from allaprima.engine.data.files import is_video, raise_if_errors
from allaprima.engine.data.index import compute_file_digest
from allaprima.engine.errors import UsageError, require_extra
from allaprima.engine.inference import outputs
from allaprima.engine.inference.animation import check_animation, translate_animation, write_animation
from allaprima.engine.inference.files import translate_files
from allaprima.engine.inference.frames import check_still_image, read_header
from allaprima.engine.inference.translator import OutputSize, Translator
from allaprima.engine.runtime.device import should_compile
from allaprima.engine.storage.provenance import Provenance, combine_digests

MAX_OUTPUTS = 2_000_000

Rows = Sequence[Sequence[Path]]  # each source with its conditions


@dataclass
class TranslationJob:
    """Each `write_…` method returns the paths that it wrote. Sources that fail are reported after all the others."""

    model: Translator
    rows: Rows
    references: Sequence[Path] | None
    _: KW_ONLY
    domain: str | None
    count: int
    seed: int
    out: Path
    root: str | None  # the sources' directories below it are reproduced in `out`
    suffix: str
    output_size: OutputSize
    quality: int

    def __post_init__(self) -> None:
        self.image_rows = [row for row in self.rows if not is_video(row[0])]
        self.video_rows = [row for row in self.rows if is_video(row[0])]
        self.inputs = [*chain.from_iterable(self.rows), *(self.references or [])]
        self.style_count = len(self.references) if self.references else self.count
        self.style_options: dict[str, Any] = {"domain": self.domain, "count": self.count, "seed": self.seed}
        self.errors: list[str] = []
        if self.video_rows or self.suffix == ".mp4":
            require_extra("video", "translating a video")

    def write_figure(self, between: int, source_paths: Sequence[Path]) -> Path:
        """`source_paths` are the files and directories in which the rows were found, which identify the figure."""
        self._reject_videos()
        target = self.out / f"{'interpolation' if between else 'grid'}{self.suffix}"
        sources, *conditions = zip(*self.rows, strict=True)
        provenance = Provenance("translate", source_paths, lambda: combine_digests(map(compute_file_digest, sources)))
        outputs.check_output_paths({target: provenance}, self.inputs)
        for source in sources:
            with self._collect_error():
                check_still_image(source)
        raise_if_errors("sources that a figure cannot show", self.errors)
        grid = self.model.grid(sources, self.references, between=between, conditions=conditions, **self.style_options)
        outputs.save_output(grid, target, provenance, self.quality)
        return target

    def write_animations(self, between: int, fps: int) -> list[Path]:
        self._reject_videos()
        check_animation(self.style_count, between, fps)
        targets = [path for (path,) in self._plan_outputs(self.rows, ["interpolation"], self.suffix)]
        styles = self.model.styles(self.references, **self.style_options)
        options: dict[str, Any] = {"between": between, "fps": fps, "output_size": self.output_size}
        progress = tqdm(targets, unit="animation", desc="translating", leave=False)
        for target, (source, *conditions) in zip(progress, self.rows, strict=True):
            with self._collect_error():
                write_animation(
                    self.model, source, styles, target, quality=self.quality, conditions=conditions, **options
                )
        raise_if_errors("sources that were not translated", self.errors)
        return targets

    def write_translations(self, compile_mode: str) -> list[Path]:
        model, output_count = self.model, len(self.rows) * self.style_count
        if output_count > MAX_OUTPUTS:
            raise UsageError(
                f"sources × styles is {output_count:,} outputs, which exceeds the limit of {MAX_OUTPUTS:,}"
            )
        if self.style_count == 1:
            labels = [""]
        elif self.references:
            labels = outputs.get_unique_stems(self.references)
        else:
            labels = [str(index + 1) for index in range(self.count)]
        image_targets = self._plan_outputs(self.image_rows, labels, self.suffix)
        video_targets = self._plan_outputs(self.video_rows, labels, ".mp4")
        styles = model.styles(self.references, **self.style_options)

        still_rows, still_targets, animations = [], [], []
        frame_count = sum(_count_frames(row[0]) for row in self.video_rows)
        for row, targets in zip(self.image_rows, image_targets, strict=True):
            with self._collect_error():
                header = read_header(row[0])
                if self.output_size == "source":
                    outputs.check_format_limit(targets[0], *header.size)
                frame_count += len(header.frame_indices)
                if len(header.frame_indices) > 1:
                    animations.append((row, targets))
                else:
                    still_rows.append(row)
                    still_targets.append(targets)

        if should_compile(compile_mode, model.device, frame_count * len(styles) // 2, model.size, model.settings.width):
            model.enable_compilation()
        if still_rows:
            self.errors += translate_files(model, still_rows, styles, still_targets, self.output_size, self.quality)
        for row, targets in animations:
            with self._collect_error():
                for style, target in zip(styles.split(1), targets, strict=True):
                    translate_animation(model, row, style, target, self.output_size, self.quality)
        for (source, *conditions), targets in zip(self.video_rows, video_targets, strict=True):
            from allaprima.engine.inference.video import translate_video

            with self._collect_error():
                for style, target in zip(styles.split(1), targets, strict=True):
                    translate_video(model, source, style, target, output_size=self.output_size, conditions=conditions)
        raise_if_errors("sources that were not translated", self.errors)
        return list(chain(*image_targets, *video_targets))

    def _plan_outputs(self, rows: Rows, labels: Sequence[str], suffix: str) -> list[list[Path]]:
        targets = outputs.get_output_paths([row[0] for row in rows], labels, self.out, suffix, self.root)
        provenances: dict[Path, Provenance] = {}
        for row, row_targets in zip(rows, targets, strict=True):
            provenances |= dict.fromkeys(row_targets, outputs.create_provenance(row[0]))
        outputs.check_output_paths(provenances, self.inputs)
        return targets

    def _reject_videos(self) -> None:
        raise_if_errors("figures and animations take images, not videos", [str(row[0]) for row in self.video_rows])

    @contextmanager
    def _collect_error(self) -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            self.errors.append(str(error))


def _count_frames(path: Path) -> int:
    """Estimate a video's frame count from its header. An unreadable file counts as 0, and is reported later."""
    from allaprima.engine.data.video import open_video

    with suppress(UsageError), open_video(path) as reader:
        return reader.frame_count
    return 0
