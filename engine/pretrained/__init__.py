"""Loaders of pretrained networks. The names are here so that commands can list them without importing torch."""

INCEPTION_NAMES = ("torchvision", "pytorch-fid")
LPIPS_BACKBONES = ("alex", "vgg")
