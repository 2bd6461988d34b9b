"""CFFT-GAN's translation of masks, conditions or edges in the style of an exemplar."""

import logging
from collections.abc import Sequence

from torch import Tensor

from allaprima.engine.data import ExemplarData
from allaprima.engine.data.files import StrPath
from allaprima.engine.errors import UsageError
from allaprima.engine.inference.inputs import ImageInput, describe_input
from allaprima.engine.inference.translator import ExportSignature, Translator
from allaprima.engine.recipes.cfft.dataset import bind_extractors, log_undetected
from allaprima.engine.recipes.cfft.inputs import ContentConverter
from allaprima.engine.recipes.cfft.recipe import ContentInfo, visualize_content
from allaprima.engine.runtime.device import Runtime
from allaprima.engine.storage.model import StoredModel
from allaprima.models import cfft

Code = tuple[Sequence[Tensor], list[Tensor]]  # the contents and their features

logger = logging.getLogger(__name__)


class ExemplarTranslator(Translator):
    OPERATORS = frozenset(
        {"adain", "fused_conv2d", "instance_norm", "residual_mlp", "spade", "spade_modulation", "window_attention"}
    )
    network: cfft.Translator

    def __init__(self, model: StoredModel[ContentInfo], runtime: Runtime, batch: int | None = None) -> None:
        super().__init__(model, runtime, batch)
        self.specs, self.size_multiple = model.dataset_info.content, self.network.multiple
        self._converter, self._is_drawn = ContentConverter(self.size, self.device), False
        self._unreported_channels = set(model.dataset_info.untrained_classes)

    def disable_extraction(self) -> None:
        self._is_drawn = True

    def check_condition_count(self, count: int) -> None:
        """If the source is a photo, it also provides the conditions that are omitted."""
        if not (count < len(self.specs) and self.specs[0].extractor and not self._is_drawn):
            super().check_condition_count(count)

    def read(self, row: Sequence[ImageInput], square: bool = False) -> list[Tensor]:
        self.check_condition_count(len(row) - 1)
        sources = [*row, *[row[0]] * (len(self.specs) - len(row))]
        pairs = zip(self.specs, sources, strict=True)
        contents = [self._converter.convert_input(spec, source, self._is_drawn) for spec, source in pairs]
        try:
            tensors = super().read(contents, square)
        except UsageError as error:
            if all(content is source for content, source in zip(contents, sources, strict=True)):
                raise
            raise UsageError(f"{' with '.join(map(describe_input, row))}: {error}") from None
        self._report_untrained_classes(tensors[0], row[0])
        return tensors

    def scan_photos(
        self, directory: StrPath, masks: StrPath | None, conditions: Sequence[StrPath], pairs: StrPath | None
    ) -> ExemplarData:
        """Scan a data set for evaluation, extracting its content as training did."""
        names = [spec.extractor for spec in self.specs if spec.extractor]
        if self._is_drawn:
            raise UsageError("evaluation reads photos; load the model without drawn=True")
        expected_count = sum(spec.kind == "picture" for spec in self.specs) - len(names)
        if names and len(conditions) != expected_count:
            raise UsageError(
                f"this model extracts {' and '.join(names)} from the photos, and takes {expected_count} --conditions "
                f"directories, not {len(conditions)}"
            )
        extractors = bind_extractors(names, self.size, self.device)
        data = ExemplarData.scan(directory, self.size, masks, conditions, pairs, extractors=extractors)
        log_undetected(data)
        return data

    def _report_untrained_classes(self, mask: Tensor, source: ImageInput) -> None:
        """Log each untrained class once, with the first mask that has it."""
        if not (channels := sorted(self._unreported_channels)):
            return
        for channel, count in zip(channels, mask[0, channels].count_nonzero((1, 2)).tolist(), strict=True):
            if count and channel in self._unreported_channels:
                self._unreported_channels.discard(channel)
                name = self.specs[0].classes[channel].describe()
                logger.warning("warning: %s has %s, which occurred in no training mask", describe_input(source), name)

    def visualize_source(self, source: Tensor) -> Tensor:
        return visualize_content(source, self.specs[0].kind)

    def encode_style(self, images: Tensor, *labels: Tensor) -> Tensor:
        return self.network.style(images)

    def encode(self, inputs: Sequence[Tensor]) -> Code:
        return inputs, self.network.encode(inputs)

    def decode(self, code: Code, style: Tensor) -> Tensor:
        return self.network.decode(*code, style).to(self.runtime.weight_dtype)

    @staticmethod
    def get_export_signature(model: StoredModel[ContentInfo], sampled: bool) -> ExportSignature:
        if sampled:
            raise UsageError("a cfft model cannot sample styles, so --sampled does not apply")
        size, specs = model.settings.size, enumerate(model.dataset_info.content)
        shapes = {f"condition{i}" if i else "source": (spec.channel_count, size, size) for i, spec in specs}
        return lambda network, *inputs: network(inputs[:-1], inputs[-1]), {**shapes, "reference": (3, size, size)}
