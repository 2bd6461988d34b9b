"""MUNIT (Huang et al., 2018), with an optional content bottleneck (Gabbay and Hoshen, 2020)."""

from allaprima.models.munit.networks import CODE_STRIDE, Discriminator, Generator, Munit

__all__ = ["CODE_STRIDE", "Discriminator", "Generator", "Munit"]
