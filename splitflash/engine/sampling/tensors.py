"""A batch's sampling options as tensors, like vLLM's `SamplingMetadata`."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from splitflash.engine.runner.device import Device
from splitflash.messages import SamplingOptions


class SamplingTensors(NamedTuple):
    """Each tensor is `[sequence]`.

    On a CPU, an option that no sequence uses is None, so that its kernel is skipped. On a GPU all
    are there, because one graph has to serve every batch.
    """

    seeds: Tensor
    is_random: Tensor  # otherwise the sequence is greedy
    uses_rejection: Tensor | None  # otherwise its drafts are greedy, or coupled
    temperatures: Tensor | None
    log_min_p: Tensor | None
    top_k: Tensor | None
    top_p: Tensor | None

    @classmethod
    def upload(cls, batch: Sequence[SamplingOptions], device: Device) -> "SamplingTensors":
        def upload_if(is_used: bool, values: Sequence[float], dtype: type) -> Tensor | None:
            if is_used or device.is_asynchronous:
                return device.upload(values, dtype)
            return None

        is_random = [options.temperature > 0 for options in batch]
        uses_rejection = [options.temperature > 0 and not options.coupled for options in batch]
        temperatures = [options.temperature or 1 for options in batch]
        log_min_p = [math.log(options.min_p) if options.min_p else -math.inf for options in batch]
        any_min_p = any(options.min_p for options in batch)
        any_temperature = any(temperature != 1 for temperature in temperatures)
        any_top = any(options.top_k or options.top_p < 1 for options in batch)
        return cls(
            seeds=device.upload([options.seed for options in batch]),
            is_random=device.upload(is_random, bool),
            uses_rejection=upload_if(any(uses_rejection), uses_rejection, bool),
            # One kernel applies both the temperature and min-p.
            temperatures=upload_if(any_temperature or any_min_p, temperatures, np.float32),
            log_min_p=upload_if(any_min_p, log_min_p, np.float32),
            top_k=upload_if(any_top, [options.top_k for options in batch], np.int64),
            top_p=upload_if(any_top, [options.top_p for options in batch], np.float32),
        )

    def select(self, rows: Tensor) -> "SamplingTensors":
        """Return the options of only these sequences."""
        seeds, is_random, *optional = self
        selected = (None if option is None else option[rows] for option in optional)
        return SamplingTensors(seeds[rows], is_random[rows], *selected)
