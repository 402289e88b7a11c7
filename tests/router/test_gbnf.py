"""A grammar in GBNF allows its language, or is refused with the reason."""

import pytest

from splitflash.router.protocol.errors import ApiError
from splitflash.router.protocol.limits import MAX_GBNF_RULES_AND_GROUPS
from splitflash.router.text.chat_formats import HERMES
from tests.support.chats import Chat, format_model

SUMS = r"""
# A comment may hold "quotes" and ::= too.
root ::= sum "="
sum ::= big-term (" + " big-term){0,2}
big-term ::= [1-9] [0-9]{ 0, }
    | "(" sum ")"
"""


def chat_with(grammar):
    return Chat(format_model(HERMES), grammar=grammar)


@pytest.mark.parametrize(
    ("grammar", "fits", "does_not_fit"),
    [
        (SUMS, "12 + (3 + 4)=", "1 + 2 + 3 + 4="),
        ('root ::= word "s"\r\nword ::= [a-z]+', "boats", "boat"),
        (r'root ::= "\u00e9\x41\U0001F600\n\"\\#"', 'éA😀\n"\\#', "é"),
        (r'root ::= [^"\\/\]&&~\x00-\x1f]+ [a\-c]', "[x-", "xb"),
        ('root ::= ("a" | ) . Root\nRoot ::= | "b"', "\nb", "aabb"),
        ("root ::= [+--] [a^]", ",^", ".a"),
    ],
)
def test_a_grammar_allows_its_language(grammar, fits, does_not_fit):
    chat = chat_with(grammar)
    assert chat.allows(fits)
    assert chat.allows(f"<think>hm</think>{fits}")
    assert not chat.allows(does_not_fit)


@pytest.mark.parametrize(
    ("grammar", "problem"),
    [
        ('start: "a"', "line 1 has a stray :"),
        ('root ::= "a"\nb ::= "c', 'line 2 has a stray "'),
        ('a ::= "b"', "no rule named root"),
        ("root ::= a", "the rule a is not defined"),
        ('root ::= "a"\nroot ::= "b"', "root cannot name a new rule"),
        ('root ::= ("a"', "parentheses of root"),
        (r'root ::= "\ud800"', "is no character"),
        ('"a"', "must begin with a rule"),
        ("root ::= [z-a]", "invalid character class range"),
    ],
)
def test_a_faulty_grammar_is_refused_with_the_reason(grammar, problem):
    with pytest.raises(ApiError, match=problem):
        chat_with(grammar)


@pytest.mark.parametrize("last", ['"b"', '"b" root?'], ids=["terminals", "rules"])
@pytest.mark.parametrize("num_groups", [0, 15])
def test_the_deepest_grammar_does_not_overflow_the_stack(last, num_groups):
    def chain(num_rules):
        names = ["root", *(f"r{index}" for index in range(num_rules - 1))]
        bodies = ['("a" ' * num_groups + f'"a" {name}' + ")?" * num_groups for name in names[1:]]
        return "\n".join(map("{} ::= {}".format, names, [*bodies, last]))

    num_rules = MAX_GBNF_RULES_AND_GROUPS // (1 + num_groups)
    assert chat_with(chain(num_rules)).grammar().compute_mask()
    with pytest.raises(ApiError, match="rules and groups"):
        chat_with(chain(num_rules + 2))
