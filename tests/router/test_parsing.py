"""JSON is measured before it is parsed, so that no single call gets work that grows with a body."""

import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from splitflash.router.protocol import limits, parsing
from splitflash.router.protocol.chat import ChatRequest
from splitflash.router.protocol.errors import ApiError
from splitflash.router.protocol.json_size import check_json_size
from splitflash.router.protocol.parsing import parse_body
from splitflash.router.protocol.requests import CompletionRequest
from tests.support.server import user

TOO_MANY = limits.MAX_JSON_VALUES + 1
TRICKY_TEXT = st.text('"\\[]{},:1é')
JSON_VALUES = st.recursive(
    st.none() | st.integers() | TRICKY_TEXT,
    lambda items: st.lists(items) | st.dictionaries(TRICKY_TEXT, items),
    max_leaves=10,
)


def count_items(value):
    if isinstance(value, dict):
        value = list(value.values())
    if not isinstance(value, list):
        return 0
    return max(1, len(value)) + sum(map(count_items, value))


def parse(**fields):
    body_type = ChatRequest if "messages" in fields else CompletionRequest
    return parse_body(msgspec.json.encode(fields), body_type)


@pytest.fixture
def work(monkeypatch):
    """Gives the number of values that each general decode made, and of errors in each refusal."""
    counts = {"values": [0], "errors": [0]}
    decode = parsing._decode
    explain = parsing._explain

    def counting_decode(*arguments, **options):
        value = decode(*arguments, **options)
        counts["values"].append(count_items(value))
        return value

    def counting_explain(invalid):
        counts["errors"].append(invalid.error_count())
        return explain(invalid)

    monkeypatch.setattr(parsing, "_decode", counting_decode)
    monkeypatch.setattr(parsing, "_explain", counting_explain)
    return counts


@settings(max_examples=40)
@given(JSON_VALUES)
def test_what_is_inside_strings_is_not_measured(value):
    assert check_json_size(json.dumps(value).encode(), None) == count_items(value)


@pytest.mark.parametrize("prompt", [[7] * 4_000_000, [[7] * 200] * 2048], ids=["one", "many"])
def test_token_ids_skip_the_general_parser_and_validator(work, prompt):
    body = parse(prompt=prompt, n=2, max_tokens=None, stop=["a"])
    assert body.prompt == prompt
    assert (body.n, body.max_tokens, body.stop) == (2, None, ["a"])
    assert sum(work["values"]) == 1


def test_an_unknown_field_is_skipped_unparsed_and_an_unsupported_one_is_still_refused(work):
    padding = [0] * TOO_MANY
    assert parse(messages=user("a"), metadata=padding).messages[0].role == "user"
    assert parse(prompt=["a", "b"], metadata=padding).prompts == ["a", "b"]
    with pytest.raises(ApiError, match="suffix is not supported"):
        parse(prompt="a", suffix="b", metadata=padding)
    assert sum(work["values"]) < 10


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"metadata": [[]] * 70_000}, "65536 arrays and objects"),
        ({"stop_token_ids": [1] * TOO_MANY}, "With stop_token_ids.*262144 values"),
        ({"prompt": [1] * TOO_MANY + [-1]}, "With prompt"),
        ({"prompt": [1] * TOO_MANY + [True]}, "With prompt"),
        ({"top_k": 10**400}, "over 400 digits"),
    ],
)
def test_json_past_a_limit_is_refused_unparsed(work, fields, message):
    with pytest.raises(ApiError, match=message):
        parse(**fields if "messages" in fields else {"prompt": "a"} | fields)
    assert sum(work["values"]) == 0


@pytest.mark.parametrize(
    "fields",
    [
        {"guided_choice": [1] * 1000},
        {"logit_bias": {f"a{index}": 0 for index in range(2000)}},
        {"structured_outputs": {f"a{index}": 0 for index in range(1000)}},
        {"messages": user([1] * 1000)},
        {"messages": [{"role": "assistant", "tool_calls": [1] * 1000}]},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_many_bad_items_make_few_errors(work, fields):
    with pytest.raises(ApiError, match=next(iter(fields))):
        parse(**fields if "messages" in fields else {"prompt": "a"} | fields)
    assert 0 < max(work["errors"]) <= 64


def test_an_error_does_not_send_a_huge_name_back():
    with pytest.raises(ApiError) as refusal:
        parse(prompt="a", structured_outputs={"a" * 100_000: 1})
    assert len(json.dumps(refusal.value.body())) < 2000
