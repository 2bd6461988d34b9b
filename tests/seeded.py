"""Weights and inputs seeded by their names. The official implementations gave the stored expected values on them."""

import math
from zlib import crc32

import numpy as np
import torch


def create_normal(name, shape):
    return torch.from_numpy(np.random.RandomState(crc32(name.encode())).standard_normal(shape))


def create_weight(name, shape):
    if len(shape) == 1:
        return create_normal(name, shape) * 0.1 + (1 if name.endswith("weight") else 0)
    return create_normal(name, shape) * math.sqrt(2 / math.prod(shape[1:]))


def create_image(name, shape):
    return create_normal(name, shape).tanh()
