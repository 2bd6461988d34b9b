"""Extractors derive CFFT-GAN's content images from photos with pretrained detectors. This module imports no torch."""

from typing import Literal

ExtractorName = Literal["sketches", "face-edges", "poses", "head-pose"]

# Runs identify an extractor by its name alone, so one that draws other images needs a new name.
EXTRACTOR_CLASSES = {
    "sketches": f"{__name__}.sketches:SketchExtractor",
    "face-edges": f"{__name__}.faces:FaceEdgeExtractor",
    "poses": f"{__name__}.poses:PoseExtractor",
    "head-pose": f"{__name__}.faces:HeadPoseExtractor",
}
