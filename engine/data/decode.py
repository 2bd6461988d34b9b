"""Decoders from files to square uint8 crops of one size, with Pillow or DALI."""

import importlib.util
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from allaprima.engine.data.images import get_square_box, read_square
from allaprima.engine.data.index import ImageFile
from allaprima.engine.data.masks import MaskClass, read_mask
from allaprima.engine.errors import UsageError, require_extra
from allaprima.engine.runtime.workers import get_worker_count


class CropRequest(NamedTuple):
    """The largest square crop of `file`, at `position` in [0, 1] along its longer side."""

    file: ImageFile
    position: float = 0.5


def is_dali_available() -> bool:
    return bool(importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.dali"))


def select_loader(loader: str, device: torch.device) -> str:
    """Return "dali" or "pillow". "auto" selects DALI if it is installed and `device` is a GPU."""
    if loader not in ("auto", "dali", "pillow"):
        raise UsageError(f"unknown loader {loader!r}; expected auto, dali or pillow")
    if loader == "auto":
        return "dali" if device.type == "cuda" and is_dali_available() else "pillow"
    if loader == "dali":
        require_extra("dali", "--loader dali")
    return loader


def copy_to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy `array` to `device` asynchronously."""
    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


class PillowDecoder:
    """Decodes in a thread pool: Pillow releases the GIL, and threads receive no signals and exit with their process."""

    def __init__(self, size: int, device: torch.device, classes: Sequence[MaskClass], use_cache: bool = False) -> None:
        self.size, self.classes, self.use_cache = size, classes, use_cache
        self.device = torch.empty(0, device=device).device  # adds the index; "cuda" means GPU 0 in other threads
        self._cache: dict[tuple[str, float, bool], np.ndarray] = {}
        self._pool = ThreadPoolExecutor(get_worker_count(model_uses_cpu=device.type == "cpu"))

    def submit(self, crops: Sequence[CropRequest]) -> Callable[[], Tensor]:
        """Start decoding. The returned function waits for (N, size, size, 3) images or (N, size, size) masks."""
        is_mask = crops[0].file.mask_info is not None
        shape = (len(crops), self.size, self.size) + (() if is_mask else (3,))
        host_buffer = torch.empty(shape, dtype=torch.uint8, pin_memory=self.device.type == "cuda")
        futures = []
        for crop, output in zip(crops, host_buffer.numpy(), strict=True):
            if (key := (crop.file.path, crop.position, is_mask)) in self._cache:
                output[:] = self._cache[key]
            else:
                futures.append(self._pool.submit(self._decode_crop, *key, output))

        def get_result() -> Tensor:
            for future in futures:
                future.result()
            return host_buffer.to(self.device, non_blocking=True)

        return get_result

    def _decode_crop(self, path: str, position: float, is_mask: bool, output: np.ndarray) -> None:
        read_crop = partial(read_mask, self.classes) if is_mask else read_square
        output[:] = pixels = np.asarray(read_crop(path, self.size, position))
        if self.use_cache:
            self._cache[path, position, is_mask] = pixels

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


def define_pipeline(size: int, batch_size: int, device: torch.device) -> Any:
    """Define the DALI pipeline from JPEG bytes and crop boxes to square crops, for a GPU or the CPU."""
    from nvidia.dali import Pipeline, fn, types

    device_id = device.index if device.type == "cuda" else None
    pipeline = Pipeline(batch_size, get_worker_count(), device_id, seed=0, prefetch_queue_depth=1, exec_dynamic=True)
    with pipeline:
        images = fn.decoders.image(
            fn.external_source(name="encoded", dtype=types.UINT8, ndim=1),
            device="mixed" if device.type == "cuda" else "cpu",
            output_type=types.RGB,
            adjust_orientation=False,
            jpeg_fancy_upsampling=True,  # interpolate chroma, as libjpeg does
            # With a split between the hardware and the CUDA decoder, pixels would depend on the index in the batch.
            hw_decoder_load=0.0,
        )
        start, end = (fn.external_source(name=name, dtype=types.FLOAT, ndim=1) for name in ("start", "end"))
        crops = fn.resize(images, size=[size, size], roi_start=start, roi_end=end, interp_type=types.INTERP_CUBIC)
        pipeline.set_outputs(crops)
    return pipeline


class DaliDecoder(PillowDecoder):
    """Decodes compatible JPEG files with DALI. Pillow decodes the rest, which DALI misreads or decodes on the CPU."""

    def __init__(self, size: int, device: torch.device, classes: Sequence[MaskClass], use_cache: bool = False) -> None:
        super().__init__(size, device, classes, use_cache)
        self._pipeline_thread = ThreadPoolExecutor(1)  # a pipeline is not thread-safe
        self._pipeline: Any = None
        self._has_failed = False
        self._pending_copies: list[tuple[torch.Event, Any]] = []

    def submit(self, crops: Sequence[CropRequest]) -> Callable[[], Tensor]:
        dali_crops = [crop for crop in crops if crop.file.is_dali_compatible]
        if self._has_failed or not dali_crops:
            return super().submit(crops)
        # Files are read in parallel, because on a network drive reading is slower than decoding.
        reads = [self._pool.submit(np.fromfile, crop.file.path, np.uint8) for crop in dali_crops]
        future = self._pipeline_thread.submit(self._run_pipeline, dali_crops, reads, len(crops))
        get_dali = partial(self._get_result, future, dali_crops)
        if len(dali_crops) == len(crops):
            return get_dali
        get_pillow = super().submit([crop for crop in crops if not crop.file.is_dali_compatible])
        indices = np.argsort(np.argsort([not crop.file.is_dali_compatible for crop in crops], kind="stable"))
        return lambda: torch.cat([get_dali(), get_pillow()]).index_select(0, copy_to_device(indices, self.device))

    def _run_pipeline(self, crops: Sequence[CropRequest], reads: Sequence[Future[np.ndarray]], batch_size: int) -> Any:
        if self._pipeline is None:
            self._pipeline = define_pipeline(self.size, batch_size, self.device)
            self._pipeline.build()
        boxes = np.array([get_square_box(file.width, file.height, position) for file, position in crops], np.float32)
        start, end = boxes[:, [1, 0]].copy(), boxes[:, [3, 2]].copy()
        # Without a stream argument, `run` synchronizes, which blocks this thread instead of the training thread.
        return self._pipeline.run(encoded=[read.result() for read in reads], start=start, end=end)[0]

    def _get_result(self, future: Future[Any], crops: Sequence[CropRequest]) -> Tensor:
        if not self._has_failed:
            try:
                return self._copy_to_tensor(future.result().as_tensor())
            except (RuntimeError, ImportError) as error:  # one rejected file makes a pipeline unusable
                warnings.warn(f"DALI failed; falling back to Pillow: {error}", stacklevel=2)
                self._has_failed = True
        return super().submit(crops)()

    def _copy_to_tensor(self, buffer: Any) -> Tensor:
        if self.device.type != "cuda":
            return torch.from_numpy(np.array(buffer)).to(self.device)
        # DALI frees DLPack tensors after a device-wide synchronization in its own thread, which would invalidate a
        # CUDA graph capture. So copy `buffer`, and keep a reference to it until the copy has completed.
        tensor = torch.as_tensor(buffer, device=self.device).clone()
        self._pending_copies = [(event, source) for event, source in self._pending_copies if not event.query()]
        self._pending_copies.append((torch.cuda.current_stream(self.device).record_event(), buffer))
        return tensor

    def close(self) -> None:
        self._pipeline_thread.shutdown(cancel_futures=True)
        super().close()
        for event, _ in self._pending_copies:
            event.synchronize()
        self._pending_copies, self._pipeline = [], None
