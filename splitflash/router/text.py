"""Text to tokens, and back."""

from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from splitflash.errors import SetupError
from splitflash.router.errors import ApiError

_CONTEXT_TOKENS = 4
_UNFINISHED = "\ufffd"  # what the first bytes of a character decode to


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        try:
            self._templates: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            self._backend = self._templates.backend_tokenizer
        except Exception as error:  # transformers and tokenizers raise many types
            raise SetupError(f"cannot load the tokenizer in {folder}: {error}") from None
        self._backend.no_truncation()
        self._backend.no_padding()
        self.can_chat = self._templates.chat_template is not None
        eos = self._templates.eos_token_id
        self.eos_token_ids = frozenset([] if eos is None else [eos])

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        # Of the encoders, only those for batches release the GIL.
        (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return encoding.ids

    def encode_chat(self, messages: list[dict[str, Any]], **variables: Any) -> list[int]:
        """transformers renders the template in Jinja's sandbox."""
        if not self.can_chat:
            raise ApiError("This model has no chat template. Use /v1/completions.", "messages")
        try:
            text = self._templates.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True, **variables
            )
        except Exception as error:  # a template may raise anything
            raise ApiError(
                f"The chat template refused these messages: {error}", "messages"
            ) from None
        return self.encode(text, add_special_tokens=False)

    def decode(self, tokens: list[int]) -> str:
        return self._backend.decode(tokens, skip_special_tokens=True)


class Detokenizer:
    """Gives each token's text as soon as it is whole. The pieces join to the decoded answer."""

    def __init__(self, tokenizer: Tokenizer, prompt: list[int]) -> None:
        self._decode = tokenizer.decode
        # A token's text can depend on the one before it, as with a leading space.
        self._given, self._pending = prompt[-_CONTEXT_TOKENS:], list[int]()
        self._given_text = self._decode(self._given)
        if self._given_text.endswith(_UNFINISHED):
            self._given, self._given_text = [], ""

    def push(self, token: int) -> str:
        self._pending.append(token)
        text = self.rest()
        if not text or text.endswith(_UNFINISHED):
            return ""
        self._given, self._pending = self._pending, []
        self._given_text = self._decode(self._given)
        return text

    def rest(self) -> str:
        """What is held back, for when the answer ends within a character."""
        if not self._pending:
            return ""
        return self._decode(self._given + self._pending)[len(self._given_text) :]
