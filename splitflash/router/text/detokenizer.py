"""This module decodes an answer one token at a time."""

from splitflash.router.text.tokenizer import Tokenizer

_NUM_PROMPT_CONTEXT_TOKENS = 4
_REPLACEMENT_CHAR = "\ufffd"  # The first bytes of an incomplete character decode to this.


class IncrementalDetokenizer:
    """Returns each token's text as soon as it is complete. The texts join to the decoded answer.

    A token's text can depend on the token before it, as a leading space does. So new tokens are
    decoded behind a few earlier ones, the context, whose own text is then cut off.
    """

    def __init__(
        self, tokenizer: Tokenizer, prompt_token_ids: list[int], *, skip_special: bool
    ) -> None:
        self._tokenizer = tokenizer
        self._skip_special = skip_special
        self._pending_token_ids: list[int] = []  # Their text has not been returned yet.
        self._set_context(prompt_token_ids[-_NUM_PROMPT_CONTEXT_TOKENS:])
        if self._context_text.endswith(_REPLACEMENT_CHAR):
            self._set_context([])

    def push(self, token_id: int) -> str:
        """Add a token, and return the text that it completes. That may be none."""
        if self._tokenizer.is_byte_level and not self._pending_token_ids:
            # Context makes no difference here, so the token's text can come from a cache.
            text = self._tokenizer.decode_token(token_id, self._skip_special)
            if _REPLACEMENT_CHAR not in text:
                return text

        self._pending_token_ids.append(token_id)
        text = self.pending_text()
        if not text or text.endswith(_REPLACEMENT_CHAR):
            return ""
        self._set_context(self._pending_token_ids)
        self._pending_token_ids = []
        return text

    def pending_text(self) -> str:
        """Return the text that is held back. An answer that ends inside a character needs it."""
        if not self._pending_token_ids:
            return ""
        token_ids = self._context_token_ids + self._pending_token_ids
        text = self._tokenizer.decode(token_ids, skip_special=self._skip_special)
        return text[len(self._context_text) :]

    def _set_context(self, token_ids: list[int]) -> None:
        self._context_token_ids = token_ids
        self._context_text = self._tokenizer.decode(token_ids, skip_special=self._skip_special)
