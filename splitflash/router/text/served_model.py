"""This module defines all that the router knows of the model."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from splitflash.engine.sampling.grammar import Vocabulary
from splitflash.router.protocol.errors import ApiError
from splitflash.router.text.tokenizer import Tokenizer

_CHARS_PER_TOKEN_OF_PROSE = 4
_PIECE_CHARS = 1 << 16
# A cut may fall inside a word or a special token, whose two parts then take more tokens.
_MAX_TOKENS_ADDED_BY_CUT = 256


class DrafterName(NamedTuple):
    method: str
    model: str | None  # Lookups have no checkpoint.


@dataclass(frozen=True)
class ServedModel:
    """Holds the model's name, tokenizer, request defaults and length limits."""

    name: str
    tokenizer: Tokenizer
    vocabulary: Vocabulary
    default_sampling: dict[str, Any]  # This has a value for each of `SamplingFields`.
    default_max_tokens: int | None
    # These two limits allow for the size of the KV cache, as well as for the model.
    max_prompt_tokens: int
    max_model_len: int
    verification: str  # This is the setting `speculative.verification`.
    root: str = ""  # This is the id or the folder that it was loaded from.
    drafter: DrafterName | None = None

    def check_name(self, name: str) -> None:
        """Raise a 404 if a request names another model. A request need not name one."""
        if name and name != self.name:
            message = f"The model {name[:200]!r} does not exist. This server has {self.name!r}."
            raise ApiError(message, "model", status=404, code="model_not_found")

    def encode_prompt(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """Tokenize a prompt, unless it plainly cannot fit.

        Tokenizing megabytes of text would take seconds, and a gigabyte.
        """
        if self._is_far_too_long(text):
            raise self.too_long_prompt_error()
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def _is_far_too_long(self, text: str) -> bool:
        """Count a long text's tokens piece by piece, and stop once they are too many."""
        if len(text) > self.max_prompt_tokens * self.tokenizer.max_token_chars:
            return True
        # Text that is not much longer than prose that fits is cheaper to tokenize just once.
        if len(text) <= max(_PIECE_CHARS, self.max_prompt_tokens * _CHARS_PER_TOKEN_OF_PROSE):
            return False
        num_tokens = 0
        for start in range(0, len(text), _PIECE_CHARS):
            piece = text[start : start + _PIECE_CHARS]
            num_tokens += len(self.tokenizer.encode(piece, add_special_tokens=False))
            num_tokens -= _MAX_TOKENS_ADDED_BY_CUT
            if num_tokens > self.max_prompt_tokens:
                return True
        return False

    def token_bytes(self, token_id: int) -> bytes:
        """Return a token's exact bytes. Decoding would lose a leading space or half a character."""
        compiled = self.vocabulary.compiled
        if compiled and not compiled.is_special_token(token_id):
            return compiled.decode_bytes([token_id])
        return self.tokenizer.decode([token_id], skip_special=False).encode()

    # Clients know an overflow by these words: LiteLLM by OpenAI's or Anthropic's, and Claude Code
    # by Anthropic's, from which it also reads the numbers.

    def too_long_prompt_error(self, num_tokens: int | None = None) -> ApiError:
        """Return the error for a prompt, which may be refused before its tokens are counted."""
        count = num_tokens or f"at least {self.max_prompt_tokens + 1}"
        problem = f"The prompt is too long: {count} tokens > {self.max_prompt_tokens} maximum"
        return self._context_length_error(problem, "prompt")

    def too_long_answer_error(self, num_prompt_tokens: int, max_tokens: int) -> ApiError:
        """Return the error for a `max_tokens` for which the prompt leaves no room."""
        problem = (
            "The input length and `max_tokens` exceed context limit: "
            f"{num_prompt_tokens} + {max_tokens} > {self.max_model_len}"
        )
        return self._context_length_error(problem, "max_tokens")

    def _context_length_error(self, problem: str, param: str) -> ApiError:
        message = f"{problem}. This model's maximum context length is {self.max_model_len} tokens."
        return ApiError(message, param, code="context_length_exceeded")
