"""This module finds where each token begins in the text that tokens are decoded to."""

from splitflash.router.text.detokenizer import IncrementalDetokenizer
from splitflash.router.text.served_model import ServedModel


class TextOffsets:
    """Decodes tokens as the reply's text was decoded, and counts the characters.

    A token that begins inside a character has that character's offset. A skipped token has the
    offset of the text that follows it.
    """

    def __init__(
        self, model: ServedModel, earlier_token_ids: list[int], *, start: int, skip_special: bool
    ) -> None:
        self._model = model
        self._num_chars = start
        self._detokenizer = IncrementalDetokenizer(
            model.tokenizer, earlier_token_ids, skip_special=skip_special
        )

    def push(self, token_id: int) -> int:
        """Add the next token, and return its offset."""
        offset = self._num_chars
        pending_text = self._detokenizer.pending_text()
        text = self._detokenizer.push(token_id)
        self._num_chars += len(text)
        if pending_text and text and not _continues_char(self._model.token_bytes(token_id)):
            # The character before was never completed, and its replacement comes first.
            offset += len(pending_text)
        return offset


def _continues_char(utf8: bytes) -> bool:
    """Any byte of a character but its first looks like 10xxxxxx."""
    return bool(utf8) and utf8[0] & 0xC0 == 0x80
