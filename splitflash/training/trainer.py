"""Steps a student through a corpus."""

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
from splitflash.training.teacher import Teacher

_STEP_TOKENS = {"cpu": 1500, "cuda": 8000}  # of answers
_RATE = 2.2e-3
_WARM_UP_STEPS = 10
_COOLING_SHARE = 0.8  # of the time, over which the rate falls to nothing
_TYPICAL_SAMPLES = 128


class Trainer:
    def __init__(
        self,
        family: str,
        model: ModelSpec,
        taps: tuple[int, ...],
        samples: Sequence[Sample],
        device: str,
    ) -> None:
        torch.manual_seed(0)
        self._samples, self._device = samples, device
        self._teacher = Teacher(model, samples, device)
        typical = Minibatch(samples[:: 1 + len(samples) // _TYPICAL_SAMPLES], device)
        with torch.device(device):
            self.student = STUDENTS[family](self._teacher, taps, typical)
        self._optimizer = Soap(self.student.named_parameters())
        self._bfloat16 = device == "cuda" or "avx512_bf16" in levels()
        self._order: list[int] = []
        self.seconds, self.samples_seen = 0.0, 0  # the caller keeps the time

    @property
    def steps(self) -> int:
        return int(self._optimizer.state["steps"])

    def step(self, share_left: float) -> None:
        """`share_left` is of the training's time."""
        batch = Minibatch(self._next_samples(), self._device, random.Random(self.steps))
        with torch.autocast(self._device, torch.bfloat16, enabled=self._bfloat16):
            loss = self.student(self._teacher.lesson(batch)).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.student.parameters(), 1.0)
        ramp = min((self.steps + 1) / _WARM_UP_STEPS, share_left / _COOLING_SHARE, 1)
        self._optimizer.step(_RATE * ramp)

    @torch.no_grad()
    def acceptance_length(self, samples: Sequence[Sample]) -> float:
        """What serving these greedy answers at a fixed K would give."""
        self.student.eval()
        tokens = steps = 0
        for sample in samples:
            batch = Minibatch([sample], self._device)
            tokens += len(batch.anchors)
            steps += batch.steps(self.student(self._teacher.exam(batch)).accepted)
        self.student.train()
        return tokens / steps

    def state(self) -> dict[str, Tensor]:
        progress = torch.tensor([self.seconds, self.samples_seen], dtype=torch.float64)
        return self._live_state() | {"progress": progress}

    @torch.no_grad()
    def resume(self, state: dict[str, Tensor]) -> None:
        for name, tensor in self._live_state().items():
            tensor.copy_(state[name])
        self.seconds, self.samples_seen = float(state["progress"][0]), int(state["progress"][1])
        torch.manual_seed(self.steps)

    def _live_state(self) -> dict[str, Tensor]:
        optimizer = {f"optimizer.{name}": x for name, x in self._optimizer.state.items()}
        return self.student.state_dict() | optimizer

    def _next_samples(self) -> list[Sample]:
        """Each pass has an order of its own, which a resumed run finds again."""
        count, chosen, tokens = len(self._samples), list[Sample](), 0
        while tokens < _STEP_TOKENS[self._device] and len(chosen) < count:
            epoch, index = divmod(self.samples_seen, count)
            if index == 0 or not self._order:
                self._order = random.Random(epoch).sample(range(count), count)
            chosen.append(self._samples[self._order[index]])
            tokens += chosen[-1].answer_length
            self.samples_seen += 1
        return chosen
