"""The trainer takes optimizer steps on a student, and evaluates it.

The code for CUDA here has never run on a GPU.
"""

import random
from collections.abc import Sequence

import torch
from torch import Tensor

from splitflash.kernels.cpu import levels
from splitflash.models.spec import ModelSpec
from splitflash.training.corpus import Sample
from splitflash.training.minibatch import Minibatch
from splitflash.training.soap import Soap
from splitflash.training.students import STUDENTS
from splitflash.training.students.block_design import FIRST_DESIGN, LATEST_DESIGN
from splitflash.training.teacher import Teacher

_ANSWER_TOKENS_PER_STEP = {"cpu": 1500, "cuda": 8000}
_MAX_CALIBRATION_SAMPLES = 128
_MAX_GRADIENT_NORM = 1.0

_NUM_WARMUP_STEPS = 10
_DECAY_FRACTION = 0.8  # the rate falls linearly to zero over this last part of the training time


def design_number_of(saved_state: dict[str, Tensor]) -> int:
    """Return the design in which to go on from a saved state, which is empty for a new run."""
    if not saved_state:
        return LATEST_DESIGN
    return int(saved_state.get("design", FIRST_DESIGN))


class Trainer:
    """A trainer owns a student and its optimizer, and walks through the training samples.

    Attributes:
        student: The drafter that is being trained.
        num_samples_seen: How many samples all steps have taken, counting repeats.
        elapsed_s: The training time so far. The caller updates it, and it is saved with the state.
    """

    def __init__(
        self,
        family: str,
        model: ModelSpec,
        aux_layer_ids: tuple[int, ...],
        samples: Sequence[Sample],
        device: str,
        design_number: int = LATEST_DESIGN,
    ) -> None:
        """Initialize a student of the family. This seeds torch's global random generator.

        To go on from a saved state, `design_number` must be what `design_number_of` gives for it.
        """
        torch.manual_seed(0)
        self._samples = samples
        self._device = device
        self._design_number = design_number
        self._teacher = Teacher(model, samples, device)

        stride = 1 + len(samples) // _MAX_CALIBRATION_SAMPLES
        calibration_batch = Minibatch(samples[::stride], device)
        with torch.device(device):
            self.student = STUDENTS[family](
                self._teacher, aux_layer_ids, calibration_batch, design_number
            )
        self.use_bfloat16 = device == "cuda" or "avx512_bf16" in levels()
        rotation_dtype = torch.bfloat16 if self.use_bfloat16 else torch.float32
        self.optimizer = Soap(self.student.named_parameters(), rotation_dtype)

        self._epoch_order: list[int] = []
        self.num_samples_seen = 0
        self.elapsed_s = 0.0

    @property
    def num_steps(self) -> int:
        return self.optimizer.num_steps

    @property
    def num_epochs(self) -> float:
        return self.num_samples_seen / len(self._samples)

    def step(self, time_left_fraction: float) -> None:
        """Train on the next minibatch.

        A run is limited by time and not by steps, so the learning rate follows
        `time_left_fraction`, which falls from 1 to 0 over the run.
        """
        batch = Minibatch(self._next_samples(), self._device, random.Random(self.num_steps))
        with torch.autocast(self._device, torch.bfloat16, enabled=self.use_bfloat16):
            output = self.student(self._teacher.training_targets(batch))
        output.loss.backward()
        torch.nn.utils.clip_grad_norm_(self.student.parameters(), _MAX_GRADIENT_NORM)

        warmup = (self.num_steps + 1) / _NUM_WARMUP_STEPS
        decay = time_left_fraction / _DECAY_FRACTION
        self.optimizer.step(self.student.peak_learning_rate * min(warmup, decay, 1))

    @torch.no_grad()
    def evaluate(self, samples: Sequence[Sample], *, is_exact: bool = True) -> float:
        """Return the acceptance length, in tokens a decode step, on samples with greedy answers.

        It is what serving the student at a fixed number of draft tokens would give for them.
        Unless `is_exact` is set, it is computed in the dtype of training, which may be faster.
        """
        self.student.eval()
        use_bfloat16 = self.use_bfloat16 and not is_exact
        num_tokens = 0
        num_decode_steps = 0
        for sample in samples:
            batch = Minibatch([sample], self._device)
            with torch.autocast(self._device, torch.bfloat16, enabled=use_bfloat16):
                output = self.student(self._teacher.evaluation_targets(batch))
            num_tokens += len(batch.anchor_rows)
            num_decode_steps += batch.count_decode_steps(output.num_accepted)
        self.student.train()
        return num_tokens / num_decode_steps

    def state_dict(self) -> dict[str, Tensor]:
        """Return all that a resumed run needs. The keys are part of the run folder's format."""
        progress = torch.tensor([self.elapsed_s, self.num_samples_seen], dtype=torch.float64)
        design = torch.tensor(self._design_number)
        return self._student_and_optimizer_tensors() | {"progress": progress, "design": design}

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        """Continue from a result of `state_dict`."""
        for name, tensor in self._student_and_optimizer_tensors().items():
            tensor.copy_(state[name])
        elapsed_s, num_samples_seen = state["progress"].tolist()
        self.elapsed_s = elapsed_s
        self.num_samples_seen = int(num_samples_seen)
        # With the initial seed, a resumed run would repeat the random draws of the first steps.
        torch.manual_seed(self.num_steps)

    def _student_and_optimizer_tensors(self) -> dict[str, Tensor]:
        """Return the live tensors, not copies of them."""
        tensors = dict(self.student.state_dict())
        for name, tensor in self.optimizer.state.items():
            tensors[f"optimizer.{name}"] = tensor
        return tensors

    def _next_samples(self) -> list[Sample]:
        """Take samples until they have enough answer tokens, or are as many as one epoch has."""
        num_samples = len(self._samples)
        chosen: list[Sample] = []
        num_tokens = 0
        while num_tokens < _ANSWER_TOKENS_PER_STEP[self._device] and len(chosen) < num_samples:
            epoch, index = divmod(self.num_samples_seen, num_samples)
            if index == 0 or not self._epoch_order:
                # The epoch's number seeds the shuffle, so a resumed run finds the same order.
                self._epoch_order = random.Random(epoch).sample(range(num_samples), num_samples)
            sample = self._samples[self._epoch_order[index]]
            chosen.append(sample)
            num_tokens += sample.num_answer_tokens
            self.num_samples_seen += 1
        return chosen
