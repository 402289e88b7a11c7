"""Builds one rank's model runner from a resolved spec.

Every engine is made here: for the Ray actors, `LLM`, training, the GPU check and the tests. This
module needs neither transformers nor a tokenizer.
"""

from collections.abc import Callable

from splitflash.engine.runner.device import Device, open_device
from splitflash.engine.runner.graphs import graph_shapes
from splitflash.engine.runner.loader import load_models
from splitflash.engine.runner.model_runner import ModelRunner
from splitflash.engine.runner.warmup import MemoryProfile, warm_up
from splitflash.engine.spec import EngineSpec
from splitflash.kernels.interface import Kernels
from splitflash.models.tensor_parallel import SINGLE_RANK, TensorParallelGroup
from splitflash.models.weights import Weights


class RunnerBuilder:
    """Loads the weights at once, and builds a runner later, when its pools' sizes are known."""

    def __init__(
        self,
        spec: EngineSpec,
        kernels: Kernels,
        *,
        tp_group: TensorParallelGroup = SINGLE_RANK,
        open_weights: Callable[..., Weights] = Weights,
        device: Device | None = None,
    ) -> None:
        self._spec = spec
        self._kernels = kernels
        self._device = device or open_device(spec.device)
        self._models = load_models(spec, kernels, open_weights, tp_group)
        self._profile: MemoryProfile | None = None

    def profile_memory(self) -> MemoryProfile:
        """Run the largest step on a GPU, and keep its memory taken until `build`."""
        if self._profile is None:
            self._profile = MemoryProfile(self._spec, self._kernels, self._models, self._device)
        return self._profile

    def build(self, spec: EngineSpec, *, warm: bool = True) -> ModelRunner:
        """Allocate the KV cache. Unless `warm` is false, also compile kernels and capture graphs.

        `spec` has the models that were loaded, but may have other pools and fast paths.
        """
        if self._profile:
            self._profile.release()
            self._profile = None
        runner = ModelRunner(spec, self._kernels, self._models, self._device)
        if warm and spec.device != "cpu":
            warm_up(runner)
        elif warm and spec.fast_paths.graphs:
            # A stand-in for a GPU has graphs too, but no kernels to compile.
            runner.capture_graphs(graph_shapes(spec), spec.limits.pass_shapes)
        return runner
