"""This module translates a grammar in GBNF, the EBNF of llama.cpp, XGrammar and vLLM, to Lark.

The two have the same operators, so only names, strings and character classes need new spellings.
llguidance has a translator too, but it breaks `\\u` escapes and alternatives on lines of their own.
"""

import re
from collections.abc import Iterator
from itertools import pairwise

from splitflash.router.protocol import limits
from splitflash.router.text.grammars.lark import LarkBuilder, string

_WORD = re.compile(
    r"""
    \s+ | \#.*
    | (?P<word>
        "(?:[^"\\]|\\.)*"  # a string
        | \[(?:[^\]\\]|\\.)*\]  # a class of characters
        | \{\s*\d+\s*(?:,\s*\d*\s*)?\}  # a count of repeats
        | [\w-]+ | ::= | [()|*+?.]
    )
    | (?P<unknown>.)
    """,
    re.VERBOSE,
)
_NAME = re.compile(r"[\w-]+")
_CHAR = re.compile(r"\\x[0-9A-Fa-f]{2}|\\u[0-9A-Fa-f]{4}|\\U[0-9A-Fa-f]{8}|\\.|.", re.DOTALL)
_CHAR_OR_RANGE = re.compile(f"({_CHAR.pattern})(?:-({_CHAR.pattern}))?", re.DOTALL)
_CONTROL_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "b": "\b", "f": "\f", "0": "\0"}


class GbnfError(Exception):
    """A grammar is not valid GBNF, or is past a limit."""


def translate_gbnf(grammar: str, lark: LarkBuilder) -> str:
    """Define the grammar's rules in Lark, and return the name of its root."""
    rules = _split_into_rules(list(_words(grammar)))
    if "root" not in rules:
        raise GbnfError("it has no rule named root")
    regular = _find_regular_rules(rules)
    names = {name: lark.new_name("TERMINAL" if name in regular else "rule") for name in rules}
    for name, words in rules.items():
        lark.define(names[name], " ".join(_translate_words(["(", *words, ")"], names)))
    return names["root"]


def _words(grammar: str) -> Iterator[str]:
    for match in _WORD.finditer(grammar):
        if match["unknown"]:
            line_number = grammar.count("\n", 0, match.start()) + 1
            raise GbnfError(f"line {line_number} has a stray {match[0]}")
        if match["word"]:
            yield match["word"]


def _split_into_rules(words: list[str]) -> dict[str, list[str]]:
    if words.count("::=") + words.count("(") > limits.MAX_GBNF_RULES_AND_GROUPS:
        raise GbnfError(f"it has more than {limits.MAX_GBNF_RULES_AND_GROUPS} rules and groups")
    starts = [index - 1 for index, word in enumerate(words) if word == "::="]
    if starts[:1] != [0]:
        raise GbnfError("it must begin with a rule, such as root ::= ...")

    rules = {}
    for start, end in zip(starts, [*starts[1:], len(words)], strict=True):
        name, body = words[start], words[start + 2 : end]
        if not _NAME.fullmatch(name) or name in rules:
            raise GbnfError(f"{name} cannot name a new rule")
        if body.count("(") != body.count(")"):
            raise GbnfError(f"the parentheses of {name} do not match")
        rules[name] = body
    return rules


def _find_regular_rules(rules: dict[str, list[str]]) -> set[str]:
    """Return the rules that lead to no recursion. Those can be terminals, which are fast."""
    uses = {name: set(filter(_NAME.fullmatch, words)) for name, words in rules.items()}
    if undefined := set().union(*uses.values()) - rules.keys():
        raise GbnfError(f"the rule {min(undefined)} is not defined")
    regular: set[str] = set()
    while found := [name for name in uses if uses[name] <= regular]:
        regular.update(found)
        for name in found:
            del uses[name]
    return regular


def _translate_words(words: list[str], names: dict[str, str]) -> Iterator[str]:
    for previous, word in pairwise(["", *words]):
        if previous in ("(", "|") and word in (")", "|"):
            yield '""'  # An alternative may be empty.
        yield _translate_word(word, names)


def _translate_word(word: str, names: dict[str, str]) -> str:
    if word.startswith('"'):
        return string("".join(map(_unescape, _CHAR.findall(word[1:-1]))))
    if word.startswith("["):
        return _translate_class(word[1:-1])
    if word == ".":
        return "/(?s:.)/"
    return names.get(word) or "".join(word.split())


def _translate_class(inside: str) -> str:
    """Spell characters by their codes, since many that are plain in GBNF are operators in Lark."""
    negation = "^" if inside.startswith("^") else ""
    items = [
        "-".join(f"\\x{{{ord(_unescape(char)):x}}}" for char in ends if char)
        for ends in _CHAR_OR_RANGE.findall(inside.removeprefix("^"))
    ]
    return f"/[{negation}{''.join(items)}]/"


def _unescape(char: str) -> str:
    if len(char) <= 2:
        return _CONTROL_ESCAPES.get(char[1], char[1]) if len(char) == 2 else char
    code = int(char[2:], 16)
    if 0xD800 <= code <= 0xDFFF or code > 0x10FFFF:
        raise GbnfError(f"{char} is no character")
    return chr(code)
