"""Serializes CUDA graph captures, of which CUDA allows one at a time in a process."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

_lock = threading.RLock()


@contextmanager
def lock_graph_capture() -> Iterator[None]:
    """Exclude the CUDA graph captures of other threads, including the autotuner's, and leave inference mode.

    A capture allocates generator state that later captures update in place, which inference tensors do not allow. The
    gradient mode is unchanged.
    """
    is_grad_enabled = torch.is_grad_enabled()
    normal_mode = torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext()
    with _lock, normal_mode, torch.set_grad_enabled(is_grad_enabled):
        yield
