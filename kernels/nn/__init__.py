"""Modules that take the arguments and the state dicts of well-known ones, and `swap`, which puts them in a model."""

from .attention import WindowAttention
from .contextual import ContextualLoss
from .norms import AdaIN, GroupNorm, InstanceNorm2d
from .spade import SPADE
from .swapping import SwapReport, swap

__all__ = ["SPADE", "AdaIN", "ContextualLoss", "GroupNorm", "InstanceNorm2d", "SwapReport", "WindowAttention", "swap"]
