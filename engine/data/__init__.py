"""The data pipeline: files → index → sampler → decoder → augmentation on the device."""

from allaprima.engine.data.content import ContentSpec, read_content, read_tensor
from allaprima.engine.data.decode import select_loader
from allaprima.engine.data.domains import DomainData
from allaprima.engine.data.exemplars import ExemplarData
from allaprima.engine.data.images import read_image
from allaprima.engine.data.loader import Batch, TrainingData, batches

__all__ = [
    "Batch",
    "ContentSpec",
    "DomainData",
    "ExemplarData",
    "TrainingData",
    "batches",
    "read_content",
    "read_image",
    "read_tensor",
    "select_loader",
]
