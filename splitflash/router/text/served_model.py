"""This module defines all that the router knows of the model."""

from dataclasses import dataclass
from typing import Any

from splitflash.config.schema import ToolFormat
from splitflash.engine.sampling.grammar import Vocabulary
from splitflash.router.protocol.errors import ApiError
from splitflash.router.text.tokenizer import Tokenizer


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
    tool_format: ToolFormat

    def check_name(self, name: str) -> None:
        """Raise a 404 if a request names another model. A request need not name one."""
        if name and name != self.name:
            message = f"The model {name[:200]!r} does not exist. This server has {self.name!r}."
            raise ApiError(message, "model", status=404, code="model_not_found")

    def encode_prompt(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """Tokenize a prompt, unless its length alone shows that it cannot fit.

        Tokenizing megabytes of text would take seconds.
        """
        if len(text) > self.max_prompt_tokens * self.tokenizer.max_token_chars:
            problem = f"The prompt has over {self.max_prompt_tokens} tokens"
            raise self.context_length_error(problem, "prompt")
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def token_bytes(self, token_id: int) -> bytes:
        """Return a token's exact bytes. Decoding would lose a leading space or half a character."""
        compiled = self.vocabulary.compiled
        if compiled and not compiled.is_special_token(token_id):
            return compiled.decode_bytes([token_id])
        return self.tokenizer.decode([token_id], skip_special=False).encode()

    def context_length_error(self, problem: str, param: str) -> ApiError:
        message = f"{problem}: the maximum context length is {self.max_model_len} tokens."
        return ApiError(message, param, code="context_length_exceeded")
