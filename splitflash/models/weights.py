"""Reads this rank's slice of each tensor, checks its shape, and packs it for the kernels.

It also keeps track of what was read. A tensor that nothing reads may be maths that we leave out.
"""

import hashlib
import logging
import time
import zlib
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor

from splitflash.errors import SetupError
from splitflash.kernels.interface import Activation, Kernels, Matrix, Norm
from splitflash.kernels.quantized import Quantized, Weight, WeightFormat, joined
from splitflash.kernels.rounding import quantize
from splitflash.models.checkpoint import Checkpoint
from splitflash.models.quantization.config import QuantizationConfig
from splitflash.models.quantization.integer_survey import survey_integer_modules
from splitflash.models.quantization.parse import read_quantization_config
from splitflash.models.quantization.reader import QuantizedReader
from splitflash.models.quantization.stored import StoredTensors
from splitflash.models.tensor_parallel import SINGLE_RANK, TensorParallelGroup
from splitflash.models.weight_file import WeightFile, open_weight_file

log = logging.getLogger(__name__)

_PROGRESS_INTERVAL_S = 5
_MAX_NAMES_IN_WARNING = 8
_UNNEEDED_SUFFIXES = (
    # Older versions of transformers saved RoPE's frequencies, which the config determines.
    ".rotary_emb.inv_freq",
    # These scales are for quantizing activations and KV. We read only those of FP8 modules' inputs.
    ".input_scale",
    "_proj_input_scale",  # of stacked experts
    ".input_global_scale",
    ".input_zero_point",
    ".output_scale",
    ".output_zero_point",
    ".q_scale",
    ".k_scale",
    ".v_scale",
    ".kv_scale",
)


class Shard(NamedTuple):
    """Describes a dimension of a matrix: its size in the checkpoint, and this rank's slice."""

    full_size: int
    local: slice


Outputs = Mapping[str, int | Shard | list[Shard]]
"""Maps the modules that are stacked into one matrix, in order, to their numbers of outputs.

A list picks several runs of a module's outputs, where it fuses parts that we keep apart.
"""


class Weights:
    """Gives access to a checkpoint's tensors. It keeps the files mapped, so drop it after loading.

    Attributes:
        exact: If this is cleared, the kernels may round the matrices that are loaded afterwards,
            and a drafter may take shortcuts.
        quantize_to: If this is set, the plain matrices that are loaded afterwards are quantized.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        kernels: Kernels,
        dtype: torch.dtype,
        device: str,
        tp_group: TensorParallelGroup = SINGLE_RANK,
    ) -> None:
        self.checkpoint_name = checkpoint.name
        self.kernels = kernels
        self.dtype = dtype
        self.device = device
        self.tp_group = tp_group
        self.exact = True
        self.quantize_to: WeightFormat | None = None

        self._files: dict[str, WeightFile] = {}  # by tensor name
        self._read_names: set[str] = set()
        self._skipped_names: set[str] = set()
        self._next_progress_time = time.monotonic() + _PROGRESS_INTERVAL_S
        self._quantization: QuantizationConfig | None = None
        self._open(checkpoint)

    def __contains__(self, name: object) -> bool:
        return name in self._files

    def find_module(self, *names: str) -> str:
        """Return the name that this checkpoint gives a module, or the first if it has none."""
        return next((name for name in names if f"{name}.weight" in self), names[0])

    def shard(self, size: int, multiple_of: int = 1) -> Shard:
        """Split a dimension among the ranks, at multiples of `multiple_of`."""
        local = self.tp_group.local_range(size, multiple_of)
        return Shard(size, slice(local.start, local.stop))

    def shard_heads(self, num_heads: int, head_dim: int) -> Shard:
        """Split a dimension among the ranks, by whole heads."""
        heads = self.tp_group.local_ids(num_heads)
        return Shard(num_heads * head_dim, slice(heads.start * head_dim, heads.stop * head_dim))

    def shard_head_parts(self, num_heads: int, part_sizes: Sequence[int]) -> list[list[Shard]]:
        """Split a dimension in which each head has several parts in turn, by whole heads.

        For each part, the result has its run in each of this rank's heads.
        """
        head_size = sum(part_sizes)
        head_starts = [head * head_size for head in self.tp_group.local_ids(num_heads)]
        return [
            [Shard(num_heads * head_size, slice(at + start, at + end)) for at in head_starts]
            for start, end in pairwise(accumulate(part_sizes, initial=0))
        ]

    def tensor(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Load a whole tensor of floats, by default in the model's dtype."""
        return self._read_floats(name, shape).to(self.device, dtype or self.dtype, copy=True)

    def indices(self, name: str, length: int) -> Tensor:
        """Load a whole vector of integers."""
        return self._read(name, (length,)).to(self.device, torch.int64, copy=True)

    def norm(self, module: str, size: int, eps: float, *, is_centred: bool = False) -> Norm:
        return Norm(self.tensor(f"{module}.weight", size), eps, is_centred)

    def bare_norm(self, size: int, eps: float) -> Norm:
        """Return a norm for which the checkpoint has no weight."""
        return Norm(torch.ones(size, dtype=self.dtype, device=self.device), eps)

    def matrix(
        self,
        outputs: Outputs,
        inputs: int | Shard,
        *,
        activation: Activation | None = None,
        is_sensitive: bool = False,
    ) -> Matrix:
        """Load linear modules as one matrix, with their biases if the checkpoint has them.

        With an `activation`, they are a gate and an up projection.
        One that `is_sensitive`, such as a router, is never rounded.
        """
        input_shard = _as_shard(inputs)
        bias = None
        first_module = next(iter(outputs))
        # Ranks that split the inputs add up their results, so only the first adds the bias.
        if f"{first_module}.bias" in self and input_shard.local.start == 0:
            bias = self._load_biases(outputs)
        weight = self._load_stacked(outputs, input_shard)
        if is_sensitive:
            return self.kernels.pack(weight, bias, activation=activation)
        weight = self._quantize(weight, self.quantize_to)
        return self.kernels.pack(weight, bias, activation=activation, exact=self.exact)

    def table(self, module: str, tokens: Shard, width: int, *, can_embed: bool) -> Matrix:
        """Load an embedding or an LM head. Unless it `can_embed`, it may only give logits."""
        bias = self._load_biases({module: tokens}) if f"{module}.bias" in self else None
        weight = self._load_stacked({module: tokens}, _as_shard(width))
        if self.quantize_to:  # No later layer evens out a head's errors, so it keeps eight bits.
            weight = self._quantize(weight, WeightFormat.INT8)
        return self.kernels.pack(weight, bias, exact=can_embed or self.exact)

    def rounding_error(self, module: str, outputs: int, inputs: int) -> Matrix | None:
        """Return what `matrix` loses of a weight that is stored in a wider dtype than ours."""
        stored = self._read_weight(module, _as_shard(outputs), _as_shard(inputs))
        if isinstance(stored, Quantized) or stored.itemsize <= self.dtype.itemsize:
            return None
        error = stored - stored.to(self.dtype)
        return self.kernels.pack(error.to(self.device, self.dtype))

    def expert_matrices(
        self, experts: Sequence[Outputs], inputs: int, *, activation: Activation | None = None
    ) -> Matrix:
        """Load the same matrix of each of several experts."""
        weights = [self._load_stacked(outputs, _as_shard(inputs)) for outputs in experts]
        self._check_same_format(weights, [next(iter(outputs)) for outputs in experts])
        quantized = (self._quantize(weight, self.quantize_to) for weight in weights)
        return self.kernels.pack_experts(quantized, activation=activation)

    def stacked_experts(
        self,
        name: str,
        shape: tuple[int, int, int],
        expert_ids: range,
        *,
        is_transposed: bool = False,
    ) -> Iterator[Weight]:
        """Yield some experts' weights from a stack of `[expert, outputs, inputs]`, to be packed.

        `is_transposed` is about a stack of floats. A quantized one never is.
        """
        if quantized := self._read_quantized_stack(name, shape, is_transposed):
            for expert_id in expert_ids:
                expert = quantized.map(itemgetter(expert_id))
                yield expert.map(lambda tensor: tensor.to(self.device))
            return
        num_experts, num_outputs, num_inputs = shape
        if is_transposed:
            stacked = self._read_floats(name, (num_experts, num_inputs, num_outputs)).mT
        else:
            stacked = self._read_floats(name, shape)
        for expert_id in expert_ids:
            weight = stacked[expert_id].to(self.device, self.dtype).contiguous()
            yield self._quantize(weight, self.quantize_to)

    def skip(self, name: str) -> None:
        """Declare that a tensor, or all of a module, is left unread on purpose."""
        self._skipped_names.add(name)

    def skip_if_copy(self, module: str, *, original: str) -> None:
        """Leave a module unread on purpose, if its weight is the same as another module's."""
        if f"{module}.weight" not in self or f"{original}.weight" not in self:
            return
        copy, source = (
            self._files[name].get_tensor(name)
            for name in (f"{module}.weight", f"{original}.weight")
        )
        if copy.dtype == source.dtype and torch.equal(copy, source):
            self.skip(module)

    def warn_of_unread_tensors(self) -> None:
        """Log one warning that names the tensors that were neither read nor skipped."""
        # The other ranks would only repeat the first, and they leave some biases to it.
        if self.tp_group.rank > 0:
            return
        unread = [name for name in self._files.keys() - self._read_names if self._is_needed(name)]
        if not unread:
            return
        listing = ", ".join(sorted(unread)[:_MAX_NAMES_IN_WARNING])
        if len(unread) > _MAX_NAMES_IN_WARNING:
            listing += f" and {len(unread) - _MAX_NAMES_IN_WARNING} more"
        log.warning(
            "%s has tensors that nothing reads, so it may not compute what its authors meant. "
            "Check that its config.json belongs to these weights. Unread: %s",
            self.checkpoint_name,
            listing,
        )

    def fingerprint(self) -> str:
        """Return a hash of every tensor's name and bytes, whatever the files and the ranks.

        Training's run folders store this value, so it must never change.
        """
        tp_group = self.tp_group
        names = sorted(self._files)
        checksums = torch.zeros(len(names), dtype=torch.int64)
        for index in range(tp_group.rank, len(names), tp_group.world_size):  # ranks take turns
            tensor = self._files[names[index]].get_tensor(names[index])
            checksums[index] = zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data)
        if tp_group.world_size > 1:
            checksums = torch.stack(tp_group.all_gather(checksums.to(self.device))).sum(dim=0)
        pairs = zip(names, checksums.tolist(), strict=True)
        text = "".join(f"{name}:{checksum};" for name, checksum in pairs)
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def _open(self, checkpoint: Checkpoint) -> None:
        checkpoint = checkpoint.on_this_host()
        for path in checkpoint.weight_files():
            file = open_weight_file(path)
            self._files |= dict.fromkeys(filter(checkpoint.uses, file.keys()), file)
        self._quantization = read_quantization_config(checkpoint)
        if self._quantization:
            survey = survey_integer_modules(self._quantization, self._files, checkpoint.name)
            self._quantization = survey.config
            self._skipped_names |= survey.zero_biases

    def _is_needed(self, name: str) -> bool:
        if name.endswith(_UNNEEDED_SUFFIXES):
            return False
        while name:
            if name in self._skipped_names:
                return False
            name = name.rpartition(".")[0]  # the module that holds it
        return True

    def _load_biases(self, outputs: Outputs) -> Tensor:
        biases = []
        for module, shard in _output_runs(outputs):
            biases.append(self._read_floats(f"{module}.bias", (shard.full_size,))[shard.local])
        return torch.cat(biases).to(self.device, self.dtype)

    def _load_stacked(self, outputs: Outputs, inputs: Shard) -> Weight:
        """Stack the modules' weights. The result is a copy, which keeps no file mapped."""
        runs = _output_runs(outputs)
        parts = [self._read_weight(module, shard, inputs) for module, shard in runs]
        self._check_same_format(parts, [module for module, _ in runs])
        weight = joined(parts, torch.cat)
        if isinstance(weight, Quantized):
            return weight.map(lambda tensor: tensor.contiguous().to(self.device))
        return weight.to(self.device, self.dtype)

    def _quantize(self, weight: Weight, weight_format: WeightFormat | None) -> Weight:
        if weight_format is None or isinstance(weight, Quantized):
            return weight
        if weight.shape[1] % 2:  # its 4-bit codes would not fill whole bytes
            weight_format = WeightFormat.INT8
        return quantize(weight, weight_format, for_int8_inputs=self.kernels.int8_activations)

    def _check_same_format(self, weights: Sequence[Weight], modules: Sequence[str]) -> None:
        module_by_format = {}
        for weight, module in zip(weights, modules, strict=True):
            weight_format = weight.kind if isinstance(weight, Quantized) else None
            module_by_format[weight_format] = module
        if len(module_by_format) > 1:
            raise SetupError(
                f"{self.checkpoint_name} quantizes modules that are multiplied together in "
                f"different ways, which is not supported: {' and '.join(module_by_format.values())}"
            )

    @property
    def _quantized_reader(self) -> QuantizedReader | None:
        if self._quantization is None:
            return None
        stored = StoredTensors(self.checkpoint_name, names=self._files, read=self._read)
        return QuantizedReader(self._quantization, stored, self.dtype)

    def _read_quantized_stack(
        self, name: str, shape: tuple[int, int, int], is_transposed: bool
    ) -> Quantized | None:
        """Return a stack of experts in MXFP4 or NVFP4, or None if it has no scales."""
        is_mxfp4 = f"{name}_blocks" in self
        if not is_mxfp4 and f"{name}_weight_scale" not in self and f"{name}_scale_inv" not in self:
            return None
        reader = self._quantized_reader
        if reader is None:
            raise SetupError(
                f"{self.checkpoint_name}: {name} is quantized, but config.json has no "
                "quantization_config"
            )
        if is_mxfp4:
            return reader.read_mxfp4_experts(name, shape)
        if is_transposed or f"{name}_weight_scale_2" not in self:
            raise SetupError(
                f"{self.checkpoint_name}: {name} is a stack of experts in FP8 or INT8, or of "
                "gpt-oss's in another format than MXFP4, which is not supported"
            )
        return reader.read_nvfp4_experts(name, shape)

    def _read_weight(self, module: str, outputs: Shard, inputs: Shard) -> Weight:
        shape = (outputs.full_size, inputs.full_size)
        reader = self._quantized_reader
        if reader and reader.is_quantized(module):
            return reader.read(module, shape, outputs.local, inputs.local)
        if reader is None and (f"{module}.qweight" in self or f"{module}.weight_packed" in self):
            raise SetupError(
                f"{self.checkpoint_name}: {module} is quantized, but config.json has no "
                "quantization_config"
            )
        return self._read_floats(f"{module}.weight", shape)[outputs.local, inputs.local]

    def _read_floats(self, name: str, shape: tuple[int, ...]) -> Tensor:
        tensor = self._read(name, shape)
        if tensor.itemsize == 1 or not tensor.is_floating_point():
            raise SetupError(
                f"{self.checkpoint_name}: {name} is {tensor.dtype}, and has no scale that we know"
            )
        return tensor

    def _read(self, name: str, shape: tuple[int, ...] | None) -> Tensor:
        """Return a view of the mapped file. Only the bytes that are then copied leave the disk."""
        if name not in self:
            raise SetupError(f"{self.checkpoint_name} lacks the tensor {name}")
        tensor = self._files[name].get_tensor(name)
        if shape is not None and tensor.shape != shape:
            raise SetupError(
                f"{self.checkpoint_name}: {name} has the shape {list(tensor.shape)}, "
                f"but config.json implies {list(shape)}"
            )
        self._read_names.add(name)
        if time.monotonic() > self._next_progress_time and self.tp_group.rank == 0:
            self._next_progress_time = time.monotonic() + _PROGRESS_INTERVAL_S
            log.info("Loaded %d tensors of %s", len(self._read_names), self.checkpoint_name)
        return tensor


def _output_runs(outputs: Outputs) -> list[tuple[str, Shard]]:
    """Return each run of outputs with its module, in the order of the stacked matrix."""
    runs = []
    for module, size in outputs.items():
        shards = size if isinstance(size, list) else [_as_shard(size)]
        runs += [(module, shard) for shard in shards]
    return runs


def _as_shard(size: int | Shard) -> Shard:
    """Take a plain size as a dimension that every rank holds whole."""
    return size if isinstance(size, Shard) else Shard(size, slice(0, size))
