"""AdaIN, instance norm, group norm and SPADE, which share their statistics."""

from .functional import adain, group_norm, instance_norm, spade

__all__ = ["adain", "group_norm", "instance_norm", "spade"]
