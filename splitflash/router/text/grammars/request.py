"""This module builds a request's grammar, and checks that a worker can follow it."""

import time
from typing import NamedTuple

from splitflash.engine.sampling.grammar import Grammar, Vocabulary
from splitflash.router.protocol import limits
from splitflash.router.protocol.errors import ApiError
from splitflash.router.text.chat_plan import ChatPlan
from splitflash.router.text.grammars.answers import AnswerFormat
from splitflash.router.text.grammars.chat import ChatRules, needs_grammar
from splitflash.router.text.grammars.lark import LarkBuilder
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
    lark = _new_builder(model, answer.param)
    return RequestGrammar(answer.param, lark.grammar(answer.write_rule(lark)))


def chat_grammar(
    model: ServedModel, plan: ChatPlan, answer: AnswerFormat | None
) -> RequestGrammar | None:
    """Return a chat's grammar, not yet compiled, or None if its answer is free."""
    if not needs_grammar(plan):
        return None
    if not plan.has_answer_format:
        answer = None  # A forced call overrides it.
    param = "tools" if plan.functions else "thinking_token_budget"
    if answer:
        param = answer.param
    lark = _new_builder(model, param)
    start = ChatRules(lark, plan).whole_answer(answer.write_rule(lark) if answer else None)
    return RequestGrammar(param, lark.grammar(start), bool(answer) and plan.has_strict_tool)


def _new_builder(model: ServedModel, param: str) -> LarkBuilder:
    compiled = model.vocabulary.compiled
    if compiled is None:
        raise ApiError("This model's tokenizer does not support structured output.", param)
    markers = model.tokenizer.marker_token_ids.items()
    return LarkBuilder({marker: id_ for marker, id_ in markers if compiled.is_special_token(id_)})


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
