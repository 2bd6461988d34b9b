"""Collectives over the processes that torchrun starts. Without torchrun they do nothing."""

import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cache

import torch
import torch.distributed as dist

from allaprima.engine.errors import UsageError

PROCESS_GROUP_TIMEOUT = timedelta(hours=2)  # the other ranks wait while rank 0 scans, samples and evaluates
FAILURE_TIMEOUT = timedelta(minutes=10)

_group_indices = itertools.count()


class PeerFailure(SystemExit):
    """Another rank has failed, and prints the cause."""


@dataclass
class DistributedContext:
    """Every host collective also carries a failure flag, so a failed rank's report matches any peer's next one."""

    rank: int = 0
    world_size: int = 1
    is_failure_reported: bool = False

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    def print(self, message: str) -> None:
        if self.is_main_process:
            print(message)

    def get_shard(self, batch_size: int) -> slice:
        """Return this rank's indices in a global batch."""
        shard_size, remainder = divmod(batch_size, self.world_size)
        if remainder:
            raise UsageError(f"batch = {batch_size} is not divisible by the world size, {self.world_size}")
        return slice(self.rank * shard_size, (self.rank + 1) * shard_size)

    def all_reduce_max(self, value: int) -> int:
        """Return the maximum over the ranks. It is computed on the hosts, so it does not synchronize with a device."""
        if self.world_size == 1:
            return value
        message = torch.tensor([value, 0])
        try:
            dist.all_reduce(message, dist.ReduceOp.MAX)
        except RuntimeError as error:
            self.is_failure_reported = True
            raise ConnectionError(f"rank {self.rank} lost its connection to another rank: {error}") from None
        if message[1]:
            self.is_failure_reported = True
            raise PeerFailure(1)
        return int(message[0])

    def barrier(self) -> None:
        """Wait for the other ranks' hosts. Raise `PeerFailure` if one has failed."""
        self.all_reduce_max(0)

    def report_failure(self) -> None:
        """Make the other ranks' next host collective raise `PeerFailure`, unless they know of a failure already."""
        if self.world_size > 1 and not self.is_failure_reported:
            self.is_failure_reported = True
            with suppress(RuntimeError):  # a peer has exited, and the original error is the one to print
                _send_failure_flag()


def _send_failure_flag() -> None:
    dist.all_reduce(torch.tensor([0, 1]), dist.ReduceOp.MAX, async_op=True).wait(FAILURE_TIMEOUT)


@cache
def _connect_to_store() -> tuple[dist.Store, int, int]:
    """Return torchrun's key-value store, the rank and the world size."""
    return next(dist.rendezvous("env://", timeout=PROCESS_GROUP_TIMEOUT))


@contextmanager
def init_distributed(device: torch.device) -> Iterator[DistributedContext]:
    """Join torchrun's process group, if any. An exception on one rank ends the block on all."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield DistributedContext()
        return
    backend, device_id = ("cpu:gloo,cuda:nccl", device) if device.type == "cuda" else ("gloo", None)
    if dist.is_initialized():
        raise UsageError("training creates its own process group; do not call init_process_group before it")
    store, rank, world_size = _connect_to_store()
    # The store outlives a group, so without a new prefix the next group would connect to the previous one's addresses.
    store = dist.PrefixStore(f"allaprima/{next(_group_indices)}", store)
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=world_size, timeout=PROCESS_GROUP_TIMEOUT, device_id=device_id
    )
    context = DistributedContext(rank, world_size)
    try:
        yield context
        context.barrier()
    except (Exception, SystemExit):
        context.report_failure()
        # torchrun kills all workers when one exits, so wait for rank 0's checkpoint. `destroy_process_group` blocks
        # while a peer is missing, so it runs only after every rank has arrived.
        with suppress(RuntimeError):
            _send_failure_flag()
            dist.destroy_process_group()
        raise
    dist.destroy_process_group()
