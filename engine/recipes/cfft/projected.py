"""CFFT-GAN's network, trained against a projected discriminator whose features also replace VGG's."""

import torch
from torch import Tensor

from allaprima.engine.data import Batch
from allaprima.engine.recipes.cfft.recipe import CfftRecipe, ContentInfo
from allaprima.engine.recipes.cfft.settings import CfftSettings
from allaprima.engine.runtime.device import Runtime
from allaprima.engine.training.projected import ProjectedStep, Translation
from allaprima.engine.training.recipe import LossTerms, NoiseSpec
from allaprima.kernels import mean_distance
from allaprima.models.cfft import Translator
from allaprima.models.projected import compute_moment_loss, compute_structure_distances
from allaprima.models.spectral_norm import run_power_iteration, share_normalized_weights


class ProjectedRecipe(ProjectedStep[CfftSettings, ContentInfo, Translator], CfftRecipe):
    def __init__(self, settings: CfftSettings, dataset_info: ContentInfo, runtime: Runtime) -> None:
        super().__init__(settings, dataset_info, runtime)
        noise = {"shift": NoiseSpec((2,), uniform=True)}
        self.configure_updates(self.model.parameters(), settings.learning_rate, 1, noise)

    def begin_step(self) -> None:
        super().begin_step()
        run_power_iteration(self.model)

    def translate(self, batch: Batch) -> Translation:
        settings, model, contents = self.settings, self.model, self.get_contents(batch)
        photo, exemplar = batch["photo"], batch["exemplar"]
        with share_normalized_weights(model):
            # The exemplar is a warp of the photo. Without the shift, the pixel loss rewards copying its layout.
            style = roll_maps(model.style(exemplar), batch["shift"])
            fake = model.decode(contents, model.encode(contents), style)
        terms = {
            "pixel": settings.pixel_weight * (fake - photo).abs().mean(),
            "structure": settings.structure_weight * compute_structure_distances(fake, photo).mean(),
            "moment": settings.moment_weight * compute_moment_loss(fake, exemplar),
        }
        domains = torch.zeros(len(photo), dtype=torch.int64, device=photo.device)
        return Translation(photo, domains, fake, domains, terms)

    def compute_feature_terms(self, real_maps: list[Tensor], fake_maps: list[Tensor]) -> LossTerms:
        distances = [mean_distance(fake, real) for fake, real in zip(fake_maps, real_maps, strict=True)]
        return {"feature": self.settings.feature_weight * torch.stack(distances).mean()}


def roll_maps(maps: Tensor, shifts: Tensor) -> Tensor:
    """Shift each of the (N, C, H, W) `maps` cyclically, by its row of `shifts` as fractions of H and W."""
    _, channels, height, width = maps.shape
    rows, columns = (
        (torch.arange(size, device=maps.device) + (shift[:, None] * size).long()) % size
        for size, shift in zip((height, width), shifts.unbind(1), strict=True)
    )
    indices = (rows[:, :, None] * width + columns[:, None]).flatten(1)[..., None].expand(-1, -1, channels)
    return maps.movedim(1, 3).flatten(1, 2).gather(1, indices).unflatten(1, (height, width)).movedim(3, 1)
