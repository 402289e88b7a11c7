"""This module decides what the target is asked while it generates the corpus.

A sample's prompt is either one of the user's, or a question that the target writes itself by
continuing an opening from `openings.txt`. The second kind takes two jobs: a question, then its
answer.
"""

import json
import random
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from splitflash.assembly.models import Models
from splitflash.errors import SetupError
from splitflash.messages import Job, SamplingOptions
from splitflash.router.protocol.chat import ChatRequest
from splitflash.router.protocol.errors import ApiError
from splitflash.router.protocol.parsing import parse_body
from splitflash.router.text.chat_prompt import render_chat_prompt
from splitflash.router.text.tokenizer import Tokenizer
from splitflash.training.config import TrainingConfig, UserPrompt

_OPENINGS = (Path(__file__).parent / "openings.txt").read_text().splitlines()
_PLACEHOLDER = "PLACEHOLDER"
_SENTENCE_ENDS = ".?!\n"

_MAX_QUESTION_TOKENS = 96
_MAX_PROMPT_TOKENS = 768
# Each answer draws its length limit from these. Short answers let a run cover more subjects, and a
# few long ones teach the student to use distant context.
_ANSWER_TOKEN_LIMITS = (128,) * 8 + (160,) * 6 + (256, 384)

_QUESTION_TEMPERATURE = 0.8
_SAMPLED_ANSWER_TEMPERATURE = 0.7
_SAMPLED_ANSWER_FRACTION = 0.15  # the other answers are greedy


class _AnswerOptions(NamedTuple):
    is_greedy: bool
    max_tokens: int


class PromptSource:
    """A prompt source makes the jobs for samples 0, 1, 2 and so on, without end.

    Every random choice for a sample is seeded by its id. A resumed run therefore only has to skip
    the ids that it has, and repeats no sample. A job's id is its sample's id, as a string.
    """

    def __init__(self, models: Models, prompts: Sequence[UserPrompt]) -> None:
        self._tokenizer = models.tokenizer
        self._stop_token_ids = frozenset(models.vocabulary.eos_token_ids)
        self._user_prompts = random.Random(0).sample(list(prompts), len(prompts))
        longest_sample = _MAX_PROMPT_TOKENS + max(_ANSWER_TOKEN_LIMITS)
        self.max_length = min(longest_sample, models.target.max_positions)  # of a job, in tokens

    def question(self, sample_id: int) -> Job | None:
        """Return the job in which the target writes the sample's question.

        The result is None if the sample has one of the user's prompts, and so needs no question.
        """
        if self._user_prompt(sample_id) is not None:
            return None
        # The template is cut where the user's text begins, so the target continues the user's turn.
        template_start, _, _ = _render(self._tokenizer, _PLACEHOLDER).partition(_PLACEHOLDER)
        return self._make_job(
            sample_id,
            text=template_start + _opening(sample_id),
            max_tokens=_MAX_QUESTION_TOKENS,
            temperature=_QUESTION_TEMPERATURE,
        )

    def answer(self, sample_id: int, question_token_ids: Sequence[int] = ()) -> Job:
        """Return the job in which the target answers the sample's prompt.

        If `question` gave a job for this sample, `question_token_ids` must be that job's output.
        """
        prompt = self._user_prompt(sample_id)
        if prompt is None:
            prompt = self._decode_question(sample_id, question_token_ids)
        options = _answer_options(sample_id)
        return self._make_job(
            sample_id,
            text=_render(self._tokenizer, prompt),
            max_tokens=options.max_tokens,
            temperature=0.0 if options.is_greedy else _SAMPLED_ANSWER_TEMPERATURE,
        )

    def _user_prompt(self, sample_id: int) -> UserPrompt | None:
        """Return the user's prompt for a sample. Even ids get one, until the prompts run out."""
        index = sample_id // 2
        if sample_id % 2 == 0 and index < len(self._user_prompts):
            return self._user_prompts[index]
        return None

    def _decode_question(self, sample_id: int, token_ids: Sequence[int]) -> str:
        continuation = self._tokenizer.decode(list(token_ids), skip_special=True)
        question = _opening(sample_id) + continuation
        if token_ids[-1] in self._stop_token_ids:
            return question
        # The question hit its length limit, so its unfinished last sentence is dropped.
        last_sentence_end = max(question.rfind(mark) for mark in _SENTENCE_ENDS)
        if last_sentence_end < 0:
            return question
        return question[: last_sentence_end + 1]

    def _make_job(self, sample_id: int, text: str, max_tokens: int, temperature: float) -> Job:
        # A chat template writes the special tokens itself.
        token_ids = self._tokenizer.encode(text, add_special_tokens=not self._tokenizer.can_chat)

        # A long prompt loses its middle, because its ends hold the template and usually the task.
        max_prompt_tokens = min(_MAX_PROMPT_TOKENS, self.max_length * 2 // 3)
        num_kept_per_end = max_prompt_tokens // 2
        if len(token_ids) > 2 * num_kept_per_end:
            token_ids = token_ids[:num_kept_per_end] + token_ids[-num_kept_per_end:]

        return Job(
            id=str(sample_id),
            prompt_token_ids=token_ids,
            max_tokens=min(max_tokens, self.max_length - len(token_ids)),
            sampling=SamplingOptions(temperature=temperature, seed=sample_id),
            stop_token_ids=self._stop_token_ids,
        )


def check_chats(models: Models, config: TrainingConfig) -> None:
    """Raise `SetupError` for a chat that the server would refuse, before it can end a long run."""
    for index, prompt in enumerate(config.prompts):
        if isinstance(prompt, str):
            continue
        location = f"prompt {index + 1}"
        if config.prompt_locations:
            location = config.prompt_locations[index]
        if not models.tokenizer.can_chat:
            raise SetupError(
                f"{location}: this is a chat, but {config.model} has no chat template. "
                "Give it plain prompts."
            )
        try:
            _render(models.tokenizer, prompt)
        except ApiError as error:
            raise SetupError(f"{location}: {error}") from None


def _render(tokenizer: Tokenizer, prompt: UserPrompt) -> str:
    """Return the text that the server would give the model for this prompt.

    Plain text becomes a user's turn, unless the model has no chat template.
    """
    if isinstance(prompt, str):
        if not tokenizer.can_chat:
            return prompt
        messages = [{"role": "user", "content": prompt}]
        return tokenizer.chat_template.render(messages, {}, add_generation_prompt=True)
    body = parse_body(json.dumps(prompt).encode(), ChatRequest)
    return render_chat_prompt(tokenizer, body)


def has_greedy_answer(sample_id: int) -> bool:
    """Return whether the sample with this id is answered at temperature 0."""
    return _answer_options(sample_id).is_greedy


def _answer_options(sample_id: int) -> _AnswerOptions:
    rng = random.Random(f"answer {sample_id}")
    is_greedy = rng.random() >= _SAMPLED_ANSWER_FRACTION
    max_tokens = rng.choice(_ANSWER_TOKEN_LIMITS)
    return _AnswerOptions(is_greedy, max_tokens)


def _opening(sample_id: int) -> str:
    return random.Random(sample_id).choice(_OPENINGS)
