"""Answers that are sampled under a JSON schema are valid, as the `jsonschema` package judges."""

import itertools
import json
import statistics
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import jsonschema
import pytest

from tests.support.server import trace, user

pytestmark = pytest.mark.clients


def record(**properties):
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


def text(max_length):
    return {"type": "string", "maxLength": max_length}


def integer(low, high):
    return {"type": "integer", "minimum": low, "maximum": high}


def array(items, min_items, max_items):
    return {"type": "array", "items": items, "minItems": min_items, "maxItems": max_items}


POINT = {"$ref": "#/$defs/point"}
SCHEMAS = {
    "a person": record(name=text(16), age=integer(0, 120)),
    "a review's sentiment": record(sentiment={"enum": ["positive", "negative", "neutral"]}),
    "a switch": record(enabled={"type": "boolean"}, kind={"const": "switch"}),
    "some colours": array(text(8), 1, 3),
    "a year": integer(1900, 2100),
    "a birthday": record(date={"type": "string", "format": "date"}),
    "a flight": record(code={"type": "string", "pattern": "^[A-Z]{2}[0-9]{3}$"}),
    "a price": record(price={"type": "number", "minimum": 0, "maximum": 99, "multipleOf": 0.01}),
    "an address": record(city=text(12), street=record(name=text(12), number=integer(1, 99))),
    "a line": record(start=POINT, end=POINT) | {"$defs": {"point": array(integer(-9, 9), 2, 2)}},
    "a result": {"anyOf": [record(value=integer(0, 9)), record(error=text(16))]},
    "a pet": record(name=text(10), owner={"type": ["string", "null"], "maxLength": 10})
    | {"required": ["name"]},
}


def parse_with_decimals(json_text):
    """Parse JSON without floats, since in binary 0.07 is no multiple of 0.01."""
    return json.loads(json_text, parse_float=Decimal)


@pytest.mark.timeout(900)
def test_200_sampled_answers_finish_and_validate(server):
    subjects = list(itertools.islice(itertools.cycle(SCHEMAS), 200))

    def ask(index, subject):
        json_schema = {"name": "a", "schema": SCHEMAS[subject]}
        return server.generate(
            user(f"Give {subject} as JSON."),
            96,
            response_format={"type": "json_schema", "json_schema": json_schema},
            temperature=1,
            # A seed selects coupled verification. The other half is verified by rejection.
            seed=index if index < 100 else None,
        )

    with ThreadPoolExecutor(16) as pool:
        replies = list(pool.map(ask, range(len(subjects)), subjects))

    finished = []
    tokens_per_step = []
    for subject, reply in zip(subjects, replies, strict=True):
        tokens_per_step += trace(reply)
        (choice,) = reply["choices"]
        if choice["finish_reason"] == "stop":
            finished.append((subject, choice["message"]["content"]))
    print(f"{len(finished)} finished, with {statistics.mean(tokens_per_step):.2f} tokens a step")

    for subject, answer in finished:
        jsonschema.validate(
            parse_with_decimals(answer),
            parse_with_decimals(json.dumps(SCHEMAS[subject])),
            format_checker=jsonschema.FormatChecker(),
        )
    assert len(finished) >= 190
    assert len(set(finished)) > 100, "the answers were hardly sampled"
    assert max(tokens_per_step) > 1, "no draft was accepted"
    server.assert_clean()
