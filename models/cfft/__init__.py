"""CFFT-GAN (Ma et al., AAAI 2023): exemplar-based translation through a cross-domain feature fusion transformer."""

from allaprima.models.cfft.discriminator import Discriminator
from allaprima.models.cfft.layout import Layout
from allaprima.models.cfft.translator import Translator

__all__ = ["Discriminator", "Layout", "Translator"]
