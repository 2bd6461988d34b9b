"""The parts of a training step that both baselines share: precision, optimizers, the CUDA graph and the EMA."""

import gc
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch._inductor import config as inductor_config

from bench.baselines.config import BaselineConfig

Tensors = dict[str, Tensor]

WARMUP_STEP_COUNT = 2  # these steps compile, select cuDNN algorithms and allocate Adam's state before the capture


class BaselineTrainer(ABC):
    ema_pairs: list[tuple[nn.Module, nn.Module]]  # (EMA network, trained network)

    def __init__(self, config: BaselineConfig | None, device: torch.device) -> None:
        self.config, self.device_type = config or BaselineConfig(), "cuda" if device.type == "cuda" else "cpu"
        self.scaler = torch.GradScaler(self.device_type, enabled=self.config.autocast == torch.float16)
        self._graph = StepGraph() if self.config.cuda_graph else None

    def step(self, batch: Tensors, step: int) -> Tensors:
        """Run one iteration on a batch with the engine's keys, and return the loss terms."""
        inputs = self.prepare_inputs(batch, step)
        # Past its default limit of 8 graphs per function, torch.compile would fall back to eager execution.
        # Inductor's layout optimization would make every convolution channels-last.
        with (
            torch.compiler.config.patch(recompile_limit=256),
            inductor_config.patch(layout_optimization=self.config.channels_last),
        ):
            losses = self._graph.run(self.run_updates, inputs) if self._graph else self.run_updates(inputs)
        # The EMA weight is a step-dependent Python scalar, so this update stays outside the CUDA graph.
        ema_weight = 1 - min(0.999, (1 + step) / (10 + step))
        with torch.no_grad():
            for ema_network, network in self.ema_pairs:
                torch._foreach_lerp_(list(ema_network.parameters()), list(network.parameters()), ema_weight)
        return losses

    def create_optimizer(self, network: nn.Module, **options: Any) -> torch.optim.Adam:
        fused, capturable = self.config.fused_adam or None, self.config.cuda_graph
        return torch.optim.Adam(network.parameters(), fused=fused, capturable=capturable, **options)

    def autocast(self) -> torch.autocast:
        dtype, use_cache = self.config.autocast, not self.config.cuda_graph  # capture does not support the cast cache
        return torch.autocast(self.device_type, dtype, enabled=dtype is not None, cache_enabled=use_cache)

    @abstractmethod
    def prepare_inputs(self, batch: Tensors, step: int) -> Tensors:
        """Return the inputs of `run_updates`, including every step-dependent scalar as a tensor on the device."""

    @abstractmethod
    def run_updates(self, inputs: Tensors) -> Tensors:
        """Run every update, without synchronizing or copying from the host, and return the detached loss terms."""


class StepGraph:
    """Runs a function normally for `WARMUP_STEP_COUNT` calls, then captures it once and replays it."""

    def __init__(self) -> None:
        # Warm-up and capture share a side stream, because autograd nodes and cuBLAS workspaces are bound to a stream.
        self.stream, self.graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        self.call_count = 0
        self.static_inputs: Tensors = {}
        self.static_outputs: Tensors = {}

    def run(self, function: Callable[[Tensors], Tensors], inputs: Tensors) -> Tensors:
        self.call_count += 1
        self.static_inputs = self.static_inputs or {name: torch.empty_like(x) for name, x in inputs.items()}
        for name, x in inputs.items():
            self.static_inputs[name].copy_(x)
        if self.call_count <= WARMUP_STEP_COUNT:
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                outputs = function(self.static_inputs)
            torch.cuda.current_stream().wait_stream(self.stream)
            return outputs
        if not self.static_outputs:
            gc.collect()  # destroying another CUDA graph during the capture would invalidate it
            with torch.cuda.graph(self.graph, stream=self.stream):
                self.static_outputs = function(self.static_inputs)
        self.graph.replay()  # capturing records the kernels without running them
        return {name: x.clone() for name, x in self.static_outputs.items()}
