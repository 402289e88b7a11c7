"""One choice of a reply, in the shape of chat or of completions."""

from collections.abc import Sequence
from typing import Any, Protocol

from splitflash.messages import Logprob
from splitflash.router.api.jobs import ServedModel
from splitflash.router.text.answer import Piece
from splitflash.router.text.parts import Parts, PartsParser

Json = dict[str, Any]
_LOWEST = -9999.0  # JSON has no infinity


class Choice(Protocol):
    def render(self, piece: Piece, prompt_logprobs: Sequence[Logprob]) -> Json:
        """The next chunk's fields. A reply that is not streamed has its whole answer as one."""


class ChatChoice:
    def __init__(
        self, model: ServedModel, parser: PartsParser, *, streamed: bool, logprobs: bool
    ) -> None:
        self._model, self._parser = model, parser
        self._streamed, self._logprobs, self._begun = streamed, logprobs, False

    def render(self, piece: Piece, prompt_logprobs: Sequence[Logprob]) -> Json:
        parts = self._parser.push(piece.text, final=piece.finish_reason is not None)
        called = piece.finish_reason == "stop" and self._parser.calls
        logprobs = None
        if self._logprobs:
            entries = list(map(self._entry, piece.token_ids, piece.logprobs))
            logprobs = {"content": entries, "refusal": None}
        return {
            "delta" if self._streamed else "message": self._message(parts),
            "logprobs": logprobs,
            "finish_reason": "tool_calls" if called else piece.finish_reason,
        }

    def _message(self, parts: Parts) -> Json:
        message: Json = {} if self._begun else {"role": "assistant"}
        self._begun, message["content"] = True, parts.content
        if parts.reasoning:  # vLLM's clients read the one, and SGLang's the other
            message["reasoning"] = message["reasoning_content"] = parts.reasoning
        if parts.tool_calls:
            message["content"], message["tool_calls"] = parts.content or None, parts.tool_calls
            for call in parts.tool_calls if not self._streamed else ():
                del call["index"]
        return message

    def _entry(self, token: int, logprob: Logprob) -> Json:
        alternatives = list(map(self._token, logprob.top_ids, logprob.top_values))
        return self._token(token, logprob.value) | {"top_logprobs": alternatives}

    def _token(self, token: int, value: float) -> Json:
        data = _token_bytes(self._model, token)
        text = data.decode(errors="replace")
        return {"token": text, "logprob": max(value, _LOWEST), "bytes": list(data)}


class TextChoice:
    def __init__(
        self, model: ServedModel, echo: tuple[str, list[int]] | None, *, logprobs: bool
    ) -> None:
        self._model, self._echo, self._logprobs = model, echo, logprobs
        self._offset = 0

    def render(self, piece: Piece, prompt_logprobs: Sequence[Logprob]) -> Json:
        text, tokens = piece.text, piece.token_ids
        logprobs: Sequence[Logprob | None] = piece.logprobs
        if self._echo:
            (prompt, ids), self._echo = self._echo, None
            text, tokens, logprobs = (
                prompt + text,
                ids + tokens,
                [None, *prompt_logprobs, *logprobs],
            )
        table = self._table(tokens, logprobs) if self._logprobs else None
        return {"text": text, "logprobs": table, "finish_reason": piece.finish_reason}

    def _table(self, tokens: list[int], logprobs: Sequence[Logprob | None]) -> Json:
        names, offsets = list(map(self._name, tokens)), []
        for token in tokens:
            offsets.append(self._offset)
            # A character counts with the token that has its first byte.
            self._offset += sum(byte & 0xC0 != 0x80 for byte in _token_bytes(self._model, token))
        return {
            "tokens": names,
            "token_logprobs": [
                None if each is None else max(each.value, _LOWEST) for each in logprobs
            ],
            "top_logprobs": list(map(self._top, names, logprobs)),
            "text_offset": offsets,
        }

    def _top(self, name: str, logprob: Logprob | None) -> dict[str, float] | None:
        """The likeliest tokens, and always the chosen one."""
        if logprob is None:
            return None
        top: dict[str, float] = {}
        ranked = zip(map(self._name, logprob.top_ids), logprob.top_values, strict=True)
        for key, value in (*ranked, (name, logprob.value)):
            top.setdefault(key, max(value, _LOWEST))
        return top

    def _name(self, token: int) -> str:
        data = _token_bytes(self._model, token)
        try:
            return data.decode()
        except UnicodeDecodeError:  # as OpenAI spells a part of a character
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _token_bytes(model: ServedModel, token: int) -> bytes:
    """Exact even for a part of a character, or a leading space, which decoding alone would lose."""
    if (table := model.vocabulary.compiled) and not table.is_special_token(token):
        return table.decode_bytes([token])
    return model.tokenizer.decode([token], skip_special=False).encode()
