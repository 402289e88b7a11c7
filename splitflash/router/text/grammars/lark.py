"""This module collects the rules of a Lark grammar, and spells a format's markup in them.

In Lark, a name in capitals is a terminal: a regular expression, which llguidance matches greedily
and never goes back on. A name in lower case is a rule, which may also hold JSON and special tokens.
"""

import json
import re
import time
from collections.abc import Callable, Iterable

from llguidance import regex_to_lark

from splitflash.router.protocol import limits
from splitflash.router.protocol.errors import ApiError
from splitflash.router.text.chat_formats import MARKER, PLACEHOLDER, first_marker
from splitflash.router.text.schemas import SchemaTooComplexError

ANY_TEXT = "/(?s:.*)/"
NO_TEXT = r"/[^\s\S]/"
_MARKER_OR_PLACEHOLDER = re.compile(f"({MARKER.pattern}|{PLACEHOLDER.pattern})")
# Rules for arguments in tags repeat parts of their schema, and so may be longer than it.
_MAX_CHARS_OF_RULES = 8 * limits.MAX_GRAMMAR_BYTES
_MAX_WRITING_S = 2.0  # This is processor time. It does not count the compiling that follows.


class LarkBuilder:
    """Names each expression that it is given, and returns them all as one grammar."""

    def __init__(
        self, special_token_ids: dict[str, int], has_special_token: Callable[[str], bool]
    ) -> None:
        """llguidance matches a special token by its id, and never as text.

        `special_token_ids` has the format's markers that are such tokens.
        """
        self._special_token_ids = special_token_ids
        self._has_special_token = has_special_token
        self._may_force_tokens = True
        self._deadline = time.thread_time() + _MAX_WRITING_S
        self._names: dict[str, str] = {}  # These are by expression, so that none is given twice.
        self._lines: list[str] = []
        self._num_names = 0
        self._num_chars = 0

    def grammar(self, start: str) -> str:
        options = [] if self._may_force_tokens else ['%llguidance {"no_forcing": true}']
        return "\n".join([*options, f"start: {start}", *self._lines])

    def allow_spelling(self, text: str) -> None:
        """Let the model spell out any special token in a client's text, such as `<think>`.

        Where only one text fits, llguidance forces the tokenizer's tokens for it. It would force
        the special token, and then refuse it.
        """
        if self._has_special_token(text.replace("\\", "")):  # A regex has escapes in it.
            self._may_force_tokens = False

    def check_time(self) -> None:
        """References can make a small schema slow to write, even if its rules stay few."""
        if time.thread_time() > self._deadline:
            raise SchemaTooComplexError

    def rule(self, expression: str) -> str:
        return self._name(expression, "rule")

    def terminal(self, expression: str) -> str:
        return self._name(expression, "TERMINAL")

    def new_name(self, prefix: str = "rule") -> str:
        """Return a name to `define` later. A rule that refers to itself needs one."""
        self._num_names += 1
        return f"{prefix}_{self._num_names}"

    def define(self, name: str, expression: str) -> None:
        self._num_chars += len(expression)
        if self._num_chars > _MAX_CHARS_OF_RULES:
            raise SchemaTooComplexError
        self._lines.append(f"{name}: {expression}")

    def markup(self, markup: str, **terminals: str) -> str:
        """Return the expression for markup. `terminals` has one for each of its placeholders."""
        return " ".join(map(self._join, self._split_at_tokens(markup, terminals))) or '""'

    def text_without(self, markup: str) -> str:
        """Return a terminal for any text that does not spell the markup's first marker."""
        marker = string(first_marker(markup))
        return self.terminal(f"{ANY_TEXT} & {not_beginning_with(f'{ANY_TEXT} {marker}')}")

    def text_then(self, text: str, markup: str) -> str:
        """Return the expression for the terminal `text`, and then markup with a marker in it."""
        first, *rest = self._split_at_tokens(markup, {})
        text = self.terminal(f"({text}) & {self.text_without(markup)}")
        if self.starts_with_token(markup):
            return " ".join([text, *map(self._join, [first, *rest])])
        # Two terminals would not do: greedily, the text would take the marker's first characters.
        return " ".join(map(self._join, [[text, *first], *rest]))

    def starts_with_token(self, markup: str) -> bool:
        return any(map(markup.startswith, self._special_token_ids))

    def _split_at_tokens(self, markup: str, terminals: dict[str, str]) -> list[list[str]]:
        """Return the markup's expressions in runs. Each special token is a run by itself."""
        runs: list[list[str]] = [[]]
        for piece in filter(None, _MARKER_OR_PLACEHOLDER.split(markup)):
            if piece in self._special_token_ids:
                runs += [[f"<[{self._special_token_ids[piece]}]>"], []]
            elif PLACEHOLDER.fullmatch(piece):
                runs[-1].append(terminals[piece.removeprefix("$")])
            else:
                runs[-1].append(string(piece))
        return [run for run in runs if run]

    def _join(self, run: list[str]) -> str:
        return run[0] if len(run) == 1 else self.terminal(" ".join(run))

    def _name(self, expression: str, prefix: str) -> str:
        self.check_time()
        key = f"{prefix}: {expression}"
        if key not in self._names:
            self._names[key] = self.new_name(prefix)
            self.define(self._names[key], expression)
        return self._names[key]


def string(text: str) -> str:
    """Quote text as Lark does, which is as JSON does, except that DEL needs an escape too."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def regex(pattern: str, ascii_classes: str = "") -> str:
    """Return a regex's terminal. `ascii_classes` may name `\\d` and `\\w`, by their letters."""
    # Lark has no empty regex, so an empty group stands for it.
    return f"/{regex_to_lark(pattern, ascii_classes) or '(?:)'}/"


def one_of(expressions: Iterable[str]) -> str:
    return f"({' | '.join(expressions)})"


def not_beginning_with(terminal: str) -> str:
    """Return the terminal for all that does not begin with a match of this one.

    What follows the match is any bytes, not `ANY_TEXT`. Only then does llguidance see at once that
    nothing is left after a match. Otherwise it tries every length that a `maxLength` allows.
    """
    return f"~({terminal} (~{NO_TEXT}))"


def check_size(num_bytes: int, param: str) -> None:
    if num_bytes > limits.MAX_GRAMMAR_BYTES:
        raise ApiError(f"{param} is over {limits.MAX_GRAMMAR_BYTES >> 10} KiB.", param)
