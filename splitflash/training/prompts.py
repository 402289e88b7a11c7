"""What the model is asked: the user's prompts, and then questions that it writes itself."""

import random
from collections.abc import Sequence
from pathlib import Path

from splitflash.assembly.models import Models
from splitflash.messages import Job, SamplingOptions

_OPENINGS = (Path(__file__).parent / "openings.txt").read_text().splitlines()
_PLACEHOLDER = "PLACEHOLDER"
_QUESTION_TOKENS = 96
_PROMPT_TOKENS = 768
# Short answers buy more subjects. A few long ones teach distant context.
_ANSWER_TOKENS = (128,) * 8 + (160,) * 6 + (256, 384)
_SAMPLED_SHARE = 0.15  # of the answers. The others are greedy.


class Curriculum:
    """Sample `n` is a function of `n` alone, so that a resumed run repeats none."""

    def __init__(self, models: Models, prompts: Sequence[str]) -> None:
        self._tokenizer, self._stops = models.tokenizer, frozenset(models.vocabulary.eos_token_ids)
        self._prompts = random.Random(0).sample(list(prompts), len(prompts))
        self.max_length = min(_PROMPT_TOKENS + max(_ANSWER_TOKENS), models.target.max_positions)

    def question(self, n: int) -> Job | None:
        """Has the model finish a user's turn, unless sample `n` has a prompt of the user's."""
        if self._given(n) is not None:
            return None
        before, _, _ = self._render(_PLACEHOLDER).partition(_PLACEHOLDER)
        start = self._encode(before + self._opening(n))
        sampling = SamplingOptions(temperature=0.8, seed=n)
        return self._job(n, start, _QUESTION_TOKENS, sampling)

    def answer(self, n: int, question: Sequence[int] = ()) -> Job:
        text = self._given(n)
        if text is None:
            text = self._opening(n) + self._tokenizer.decode(list(question), skip_special=True)
            if question[-1] not in self._stops:  # it ran on: keep whole sentences
                text = text[: max(map(text.rfind, ".?!\n")) + 1] or text
        sampled, max_tokens = self._draw(n)
        sampling = SamplingOptions(temperature=0.7 * sampled, seed=n)
        return self._job(n, self._encode(self._render(text)), max_tokens, sampling)

    def is_greedy(self, n: int) -> bool:
        return not self._draw(n)[0]

    def _draw(self, n: int) -> tuple[bool, int]:
        draw = random.Random(f"answer {n}")
        return draw.random() < _SAMPLED_SHARE, draw.choice(_ANSWER_TOKENS)

    def _given(self, n: int) -> str | None:
        """Every other sample has one, while they last."""
        turn, is_own = divmod(n, 2)
        return self._prompts[turn] if not is_own and turn < len(self._prompts) else None

    def _opening(self, n: int) -> str:
        return random.Random(n).choice(_OPENINGS)

    def _render(self, text: str) -> str:
        if not self._tokenizer.can_chat:
            return text
        chat = [{"role": "user", "content": text}]
        return self._tokenizer.render_chat(chat, {}, add_generation_prompt=True)

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=not self._tokenizer.can_chat)

    def _job(self, n: int, prompt: list[int], max_tokens: int, sampling: SamplingOptions) -> Job:
        half = min(_PROMPT_TOKENS, self.max_length * 2 // 3) // 2
        if len(prompt) > 2 * half:  # both ends hold the template, and most often the task
            prompt = prompt[:half] + prompt[-half:]
        return Job(
            str(n), prompt, min(max_tokens, self.max_length - len(prompt)), sampling, self._stops
        )
