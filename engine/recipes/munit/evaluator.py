"""The protocol of the domain models, on the two domains that a MUNIT model has."""

from collections.abc import Sequence

from allaprima.engine.data import DomainData
from allaprima.engine.data.files import StrPath
from allaprima.engine.inference import Translator
from allaprima.engine.metrics.domains import DomainEvaluator
from allaprima.engine.metrics.evaluator import EvaluationOptions
from allaprima.engine.recipes.munit.data import DomainPairData
from allaprima.engine.recipes.munit.translator import MunitTranslator


class MunitEvaluator(DomainEvaluator):
    def __init__(self, model: Translator, data: DomainData, options: EvaluationOptions) -> None:
        if options.within and isinstance(model, MunitTranslator):
            model = model.create_within_domain_translator()
        super().__init__(model, data, options)

    @staticmethod
    def scan_dataset(
        model: Translator, data: StrPath, masks: StrPath | None, conditions: Sequence[StrPath], pairs: StrPath | None
    ) -> DomainData:
        dataset = DomainEvaluator.scan_dataset(model, data, masks, conditions, pairs)
        return DomainPairData.select_domains(dataset, model.domains) if isinstance(model, MunitTranslator) else dataset
