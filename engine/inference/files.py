"""Translates image files. A thread pool decodes and encodes them while the network runs."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm

from allaprima.engine.errors import UsageError
from allaprima.engine.inference.frames import apply_alpha, read_alpha
from allaprima.engine.inference.outputs import DEFAULT_QUALITY, create_provenance, save_output
from allaprima.engine.inference.translator import OutputSize, Translator, group_by_shape
from allaprima.engine.inference.upsampling import upsample_guided
from allaprima.engine.runtime.workers import get_worker_count, open_thread_pool
from allaprima.engine.storage.grids import to_pil_image, to_uint8

BATCHES_IN_FLIGHT = 2


def translate_files(
    model: Translator,
    rows: Sequence[Sequence[Path]],
    styles: Tensor,
    targets: Sequence[Sequence[Path]],
    output_size: OutputSize = "model",
    quality: int = DEFAULT_QUALITY,
) -> list[str]:
    """Write `rows[i]`, a source and its conditions, in `styles[j]` to `targets[i][j]`.

    Return a message for each source or output that failed, after all the others have been translated.
    """
    errors: list[str] = []
    provenances = [create_provenance(row[0]) for row in rows]

    def write_output(image: Tensor, copy_event: torch.cuda.Event | None, index: int, style: int) -> None:
        if copy_event:
            copy_event.synchronize()
        try:
            if output_size == "source":
                # Decoding the source again limits the full-size images in memory to one per worker, not a batch.
                image = upsample_guided(image, model.read_guide(rows[index][0]))
            output = apply_alpha(to_pil_image(image), read_alpha(model, rows[index][0]))
            save_output(output, targets[index][style], provenances[index], quality)
        except UsageError as error:
            errors.append(str(error))

    writes: deque[Future[None]] = deque()
    worker_count = get_worker_count(model_uses_cpu=model.device.type == "cpu")
    progress = tqdm(total=len(rows) * len(styles), unit="image", desc="translating", leave=False)
    with open_thread_pool(worker_count) as pool, progress:
        for batch in _prefetch_batches(model, rows, pool, errors):
            for indices, inputs in group_by_shape(batch):
                for style, images in enumerate(model.render(inputs, styles.split(1))):
                    # The copy to the host is queued, and only the writers wait for it.
                    converted = images if output_size == "source" else to_uint8(images)
                    copies = converted.contiguous(memory_format=torch.channels_last).to("cpu", non_blocking=True)
                    copy_event = torch.cuda.current_stream(model.device).record_event() if images.is_cuda else None
                    for index, image in zip(indices, copies, strict=True):
                        writes.append(pool.submit(write_output, image, copy_event, index, style))
                    while len(writes) > max(BATCHES_IN_FLIGHT * model.batch, worker_count):
                        writes.popleft().result()
                    progress.update(len(indices))
        for write in writes:
            write.result()
    return errors


def _prefetch_batches(
    model: Translator, rows: Sequence[Sequence[Path]], pool: ThreadPoolExecutor, errors: list[str]
) -> Iterator[dict[int, list[Tensor]]]:
    """Yield batches that map row indices to tensors. Append the messages of unreadable rows to `errors`."""
    prefetch_count = BATCHES_IN_FLIGHT * model.batch
    reads = deque(pool.submit(model.read, row) for row in rows[:prefetch_count])
    batch: dict[int, list[Tensor]] = {}
    for index in range(len(rows)):
        if index + prefetch_count < len(rows):
            reads.append(pool.submit(model.read, rows[index + prefetch_count]))
        try:
            batch[index] = reads.popleft().result()
        except UsageError as error:
            errors.append(str(error))
        if len(batch) == model.batch or not reads:
            yield batch
            batch = {}
