"""Sampled answers under JSON schemas, judged by `jsonschema`."""

import json
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import jsonschema
import pytest

from tests.support.server import trace, user

pytestmark = pytest.mark.clients


def record(**properties):
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


def text(length):
    return {"type": "string", "maxLength": length}


def integer(low, high):
    return {"type": "integer", "minimum": low, "maximum": high}


def array(items, low, high):
    return {"type": "array", "items": items, "minItems": low, "maxItems": high}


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


@pytest.mark.timeout(900)
def test_200_sampled_answers_finish_and_validate(server):
    subjects = [list(SCHEMAS)[seed % len(SCHEMAS)] for seed in range(200)]

    def ask(seed, subject):
        form = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMAS[subject]}}
        # A seed selects coupled verification, so half go without, and are verified by rejection.
        sampling = {"temperature": 1, "seed": seed if seed < 100 else None}
        prompt = user(f"Give {subject} as JSON.")
        return server.generate(prompt, 96, response_format=form, **sampling)

    with ThreadPoolExecutor(16) as pool:
        replies = list(pool.map(ask, range(200), subjects))
    finished = [
        (subject, reply["choices"][0]["message"]["content"])
        for subject, reply in zip(subjects, replies, strict=True)
        if reply["choices"][0]["finish_reason"] == "stop"
    ]
    steps = [count for reply in replies for count in trace(reply)]
    print(f"{len(finished)} finished, with {sum(steps) / len(steps):.2f} tokens a step")
    for subject, answer in finished:
        # Decimals, since in binary 0.07 is no multiple of 0.01.
        value, schema = (
            json.loads(each, parse_float=Decimal) for each in (answer, json.dumps(SCHEMAS[subject]))
        )
        jsonschema.validate(value, schema, format_checker=jsonschema.FormatChecker())
    assert len(finished) >= 190
    assert len(set(finished)) > 100, "the answers were hardly sampled"
    assert sum(steps) > len(steps)
    server.assert_clean()
