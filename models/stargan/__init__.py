"""StarGAN v2 (Choi et al., 2020) and its content bottleneck (Gabbay and Hoshen, 2020)."""

from allaprima.models.stargan.networks import LATENT_DIM, Discriminator, StarGAN

__all__ = ["LATENT_DIM", "Discriminator", "StarGAN"]
