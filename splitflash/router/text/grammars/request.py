"""This module builds a request's grammar, and checks that a worker can follow it."""

import time
from collections.abc import Callable
from typing import NamedTuple

from splitflash.engine.sampling.grammar import Grammar, Vocabulary
from splitflash.router.protocol import limits
from splitflash.router.protocol.errors import ApiError
from splitflash.router.text.chat_plan import ChatPlan
from splitflash.router.text.grammars.answers import AnswerFormat
from splitflash.router.text.grammars.chat import ChatRules
from splitflash.router.text.grammars.lark import LarkBuilder
from splitflash.router.text.schemas import SchemaTooComplexError
from splitflash.router.text.served_model import ServedModel


class RequestGrammar(NamedTuple):
    """Holds a whole grammar, and the request's field that asked for it."""

    param: str
    source: str
    has_strict_tools_too: bool = False

    @property
    def subject(self) -> str:
        """This names the fields in which a fault of the grammar may lie."""
        return f"{self.param} or tools" if self.has_strict_tools_too else self.param


def completion_grammar(model: ServedModel, answer: AnswerFormat | None) -> RequestGrammar | None:
    """Return a completion's grammar, not yet compiled, or None if its answer is free."""
    if answer is None:
        return None
    return RequestGrammar(answer.param, _write_source(model, answer.param, answer.write_rule))


def chat_grammar(
    model: ServedModel, plan: ChatPlan, answer: AnswerFormat | None
) -> RequestGrammar | None:
    """Return a chat's grammar, not yet compiled, or None if its answer is free."""
    if not plan.needs_grammar:
        return None
    if not plan.has_answer_format:
        answer = None  # A forced call overrides it.
    param = "tools" if plan.functions else "thinking_token_budget"
    if answer:
        param = answer.param

    def write_start(lark: LarkBuilder) -> str:
        return ChatRules(lark, plan).whole_answer(answer.write_rule(lark) if answer else None)

    source = _write_source(model, param, write_start)
    return RequestGrammar(param, source, bool(answer) and plan.has_strict_tool)


def _write_source(model: ServedModel, param: str, write_start: Callable[[LarkBuilder], str]) -> str:
    compiled = model.vocabulary.compiled
    if compiled is None:
        raise ApiError("This model's tokenizer does not support structured output.", param)
    markers = model.tokenizer.marker_token_ids.items()
    special_token_ids = {marker: id_ for marker, id_ in markers if compiled.is_special_token(id_)}

    def has_special_token(text: str) -> bool:
        token_ids = model.tokenizer.encode(text, add_special_tokens=False)
        return any(map(compiled.is_special_token, token_ids))

    lark = LarkBuilder(special_token_ids, has_special_token)
    try:
        return lark.grammar(write_start(lark))
    except SchemaTooComplexError:
        raise ApiError(f"{param} cannot be enforced: it makes too large a grammar", param) from None


def check_grammar(model: ServedModel, grammar: RequestGrammar) -> None:
    """Compile a grammar, and refuse it if it cannot be used. This may take seconds."""
    if problem := _try_first_mask(grammar.source, model.vocabulary):
        raise ApiError(f"{grammar.subject} cannot be enforced: {problem}", grammar.param)


def _try_first_mask(source: str, vocabulary: Vocabulary) -> str:
    """Compute the grammar's first token mask, and return what is wrong with it, or "".

    A worker will do the same. A slow grammar would hold up other requests there, but not here.
    """
    started_at = time.thread_time()
    grammar = Grammar(vocabulary, source)
    grammar.compute_mask()
    if grammar.error:
        return grammar.error
    if time.thread_time() - started_at > limits.MAX_FIRST_MASK_S:
        return "it is too slow to follow"
    return ""
