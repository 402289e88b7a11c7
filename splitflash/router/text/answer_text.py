"""This module takes a choice's decoded text through its stop strings and, in a chat, its parser."""

from splitflash.router.protocol.chat import ChatRequest
from splitflash.router.protocol.requests import GenerationRequest
from splitflash.router.text.message_parts import MessagePart, PartKind
from splitflash.router.text.parsing.chat_parser import ChatParser
from splitflash.router.text.stop_strings import StopStrings


class AnswerText:
    """Gathers what the client gets of one choice: text, or with a parser the parts of a message.

    In a chat, a stop string ends the content. It does not apply in reasoning or in a call, where
    it would take the answer with it. One that has a marker in it, such as `</think>`, can only be
    meant for the markup, and so applies to all the text.
    """

    def __init__(self, body: GenerationRequest, parser: ChatParser | None) -> None:
        self._parser = parser
        self._includes_reasoning = not isinstance(body, ChatRequest) or body.include_reasoning
        self._text = ""
        self._parts: list[MessagePart] = []

        stops = body.stop_strings
        content_stops = [stop for stop in stops if parser and not parser.has_marker(stop)]
        text_stops = [stop for stop in stops if stop not in content_stops]
        include_match = body.include_stop_str_in_output
        self._text_stops = StopStrings(text_stops, include_match=include_match)
        self._content_stops = StopStrings(content_stops, include_match=include_match)

    @property
    def stop_string(self) -> str | None:
        """This is the stop string that has ended the answer, if one has."""
        return self._content_stops.match or self._text_stops.match

    @property
    def is_reasoning(self) -> bool:
        return self._parser is not None and self._parser.is_reasoning

    def push(self, new_text: str, *, may_stop: bool) -> None:
        text = self._text_stops.push(new_text, may_stop=may_stop)
        if self._parser is None:
            self._text += text
        elif text:
            self._add_parts(self._parser.push(text), may_stop=may_stop)

    def finish(self, *, was_cut: bool) -> None:
        """Add all that was held back. `was_cut` says that the model had more to write."""
        text = self._text_stops.release()
        if self._parser is None:
            self._text += text
            return
        parts = self._parser.push(text) + self._parser.finish(was_cut=was_cut)
        self._add_parts(parts, may_stop=False)
        self._add("content", self._content_stops.release())

    def take(self) -> tuple[str, list[MessagePart]]:
        """Return the text and the parts that have been added since the last call."""
        taken = self._text, self._parts
        self._text = ""
        self._parts = []
        return taken

    def _add_parts(self, parts: list[MessagePart], *, may_stop: bool) -> None:
        for kind, text in parts:
            if self._content_stops.match:
                return
            if kind == "content":
                self._add(kind, self._content_stops.push(text, may_stop=may_stop))
            else:
                self._add("content", self._content_stops.release())
                if kind != "reasoning" or self._includes_reasoning:
                    self._add(kind, text)

    def _add(self, kind: PartKind, text: str) -> None:
        """Add text to the step's parts. It joins the last one, so that a step has few."""
        if not text:
            return
        if self._parts and self._parts[-1].kind == kind != "tool_name":
            text = self._parts.pop().text + text
        self._parts.append(MessagePart(kind, text))
