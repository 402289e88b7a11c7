"""This module decodes an answer one token at a time, at a cost that does not grow with it."""

import codecs

from splitflash.router.text.tokenizer import Tokenizer

_MAX_CONTEXT_TOKENS = 4  # A character has up to four bytes, and so lies in up to four tokens.
_REPLACEMENT_CHAR = "\ufffd"  # The first bytes of an incomplete character decode to this.


class IncrementalDetokenizer:
    """Returns each character as soon as it is certain. The texts join to the decoded answer.

    A token's text can depend on the tokens before it, as a leading space or the rest of a character
    does. So a token is decoded behind a few earlier ones, the context, whose text is then cut off.

    There is one difference from decoding at once. With byte fallback, an invalid byte makes the
    tokenizer replace the valid characters before it in its run of bytes, and here those stay.
    """

    def __init__(
        self, tokenizer: Tokenizer, prompt_token_ids: list[int], *, skip_special: bool
    ) -> None:
        self._tokenizer = tokenizer
        self._skip_special = skip_special
        # The context's text ends in a replacement character, which further bytes may yet complete.
        self._holds_last_char = False
        # With byte fallback, these are the tokens of an incomplete character. They are no context.
        self._byte_token_ids: list[int] = []
        self._is_in_invalid_run = False

        self._set_context(prompt_token_ids[-_MAX_CONTEXT_TOKENS:])
        hides_earlier_text = not self._context_text and len(prompt_token_ids) > _MAX_CONTEXT_TOKENS
        if hides_earlier_text or self._context_text.endswith(_REPLACEMENT_CHAR):
            # These tokens are skipped, or cut a character. With no text before it, the answer would
            # lose its leading space.
            self._set_context(tokenizer.plain_token_ids)

    def push(self, token_id: int) -> str:
        """Add a token, and return the text that it makes certain. That may be none."""
        tokenizer = self._tokenizer
        if tokenizer.is_byte_level and not self._holds_last_char:
            # Context makes no difference here, so the token's text can come from a cache.
            text = tokenizer.decode_token(token_id, self._skip_special)
            if _REPLACEMENT_CHAR not in text:
                return text

        if tokenizer.is_skipped(token_id, skip_special=self._skip_special):
            return ""
        if token_id in tokenizer.fallback_bytes:
            return self._push_fallback_byte(token_id)
        if tokenizer.fallback_bytes:
            self._is_in_invalid_run = False
            return self._replace_byte_tokens() + self._decode_whole_chars([token_id])
        return self._push_partial_chars(token_id)

    def pending_text(self) -> str:
        """Return the text that is held back. An answer that ends inside a character needs it."""
        if self._holds_last_char:
            return _REPLACEMENT_CHAR
        return _REPLACEMENT_CHAR * len(self._byte_token_ids)

    def _push_partial_chars(self, token_id: int) -> str:
        """Add a token that may begin or end inside a character. Only the last can be in doubt."""
        text = self._text_behind_context([token_id])
        self._holds_last_char = text.endswith(_REPLACEMENT_CHAR)
        self._set_context([*self._context_token_ids, token_id][-_MAX_CONTEXT_TOKENS:])
        return text.removesuffix(_REPLACEMENT_CHAR)

    def _push_fallback_byte(self, token_id: int) -> str:
        """Add a token of one byte. Once a run of bytes is invalid, all of its rest is replaced."""
        self._byte_token_ids.append(token_id)
        if not self._is_in_invalid_run:
            utf8 = b"".join(self._tokenizer.fallback_bytes[each] for each in self._byte_token_ids)
            try:
                char = codecs.getincrementaldecoder("utf-8")().decode(utf8)
            except UnicodeDecodeError:
                self._is_in_invalid_run = True
            else:
                if not char:
                    return ""
                text = self._decode_whole_chars(self._byte_token_ids)
                self._byte_token_ids = []
                return text
        return self._replace_byte_tokens()

    def _replace_byte_tokens(self) -> str:
        """Give up the incomplete character, and return a replacement for each of its bytes."""
        text = self.pending_text()
        if self._byte_token_ids:
            self._set_context(self._byte_token_ids)
            self._byte_token_ids = []
        return text

    def _decode_whole_chars(self, token_ids: list[int]) -> str:
        text = self._text_behind_context(token_ids)
        self._set_context(token_ids)
        return text

    def _text_behind_context(self, token_ids: list[int]) -> str:
        """Return the text of new tokens, together with the character that was held back."""
        num_returned_chars = len(self._context_text)
        if self._holds_last_char:
            num_returned_chars -= 1
        return self._decode(self._context_token_ids + token_ids)[num_returned_chars:]

    def _set_context(self, token_ids: list[int]) -> None:
        self._context_token_ids = token_ids
        self._context_text = self._decode(token_ids)

    def _decode(self, token_ids: list[int]) -> str:
        return self._tokenizer.decode(token_ids, skip_special=self._skip_special)
