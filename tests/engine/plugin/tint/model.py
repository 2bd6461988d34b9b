from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from allaprima.engine.data import DomainData
from allaprima.engine.inference import Translator
from allaprima.engine.metrics.evaluator import Evaluator
from allaprima.engine.settings.stored import DatasetInfo
from allaprima.engine.storage.grids import SampleGrid
from allaprima.engine.training.optimizers import AdamConfig
from allaprima.engine.training.recipe import Recipe, Update
from tint import TintSettings


def get_mean_color(images):
    return images.mean((2, 3), keepdim=True)


class TintNetwork(nn.Conv2d):
    def __init__(self):
        super().__init__(3, 3, 1)

    def forward(self, source, color):
        return (source + super().forward(color)).tanh()


class TintRecipe(Recipe[TintSettings, DatasetInfo, TintNetwork]):
    INFO_CLASS = DatasetInfo

    def __init__(self, settings, dataset_info, runtime):
        super().__init__(settings, dataset_info, runtime)
        self.model = runtime.move_to_device(TintNetwork())
        self.discriminators = {f"patch{size}": runtime.move_to_device(nn.Conv2d(3, 1, size)) for size in (1, 8)}
        betas, networks = (settings.tint_beta1, 0.9), self.get_networks()
        self.optimizers = {name: AdamConfig(list(each.parameters()), 0.01, betas) for name, each in networks.items()}
        self.updates = [
            Update("generator", ("model",), self.compute_generator_loss),
            *(Update(name, (name,), partial(self.compute_discriminator_loss, name)) for name in self.discriminators),
        ]

    @staticmethod
    def scan_dataset(settings, directory):
        return DomainData.scan(directory, settings.size), DatasetInfo()

    @staticmethod
    def build_network(settings, dataset_info):
        return TintNetwork()

    def compute_generator_loss(self, batch, cache):
        fake = self.model(batch["source"], get_mean_color(batch["reference"]))
        cache["fake"] = fake.detach()
        terms = {name: F.softplus(-network(fake)).mean() for name, network in self.discriminators.items()}
        terms["color"] = F.l1_loss(get_mean_color(fake), get_mean_color(batch["reference"]))
        return sum(terms.values()), terms

    def compute_discriminator_loss(self, name, batch, cache):
        network = self.discriminators[name]
        loss = (F.softplus(network(cache["fake"])) + F.softplus(-network(batch["reference"]))).mean()
        return loss, {"adversarial": loss}

    def generate_samples(self, ema_model, preview):
        columns = [ema_model(preview["source"], color) for color in get_mean_color(preview["reference"]).split(1)]
        return SampleGrid(preview["source"], preview["reference"], torch.stack(columns, 1))


class TintTranslator(Translator):
    def encode_style(self, images, *labels):
        return get_mean_color(images)

    def encode(self, inputs):
        return inputs[0]

    def decode(self, code, style):
        return self.network(code, style).float()


class TintEvaluator(Evaluator):
    protocol = "each image as its own reference"

    @staticmethod
    def scan_dataset(model, data, masks, conditions, pairs):
        return DomainData.scan(data, model.size)

    def get_sample_counts(self, metric):
        return iter(())

    def compute_metrics(self, metrics):
        files = [file for files in self.validation_files.values() for file in files]
        outputs = self.translate(self.read_inputs([[file] for file in files]), [self.model.styles(files)])[:, 0]
        error = F.l1_loss(get_mean_color(outputs.float()), get_mean_color(self.read_images(files).float()))
        yield self.create_result("color_error", float(error), styles="reference", generated=len(files))
