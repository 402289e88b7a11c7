"""Every route has the same guards and limits, and refuses in the form of its own API."""

import asyncio
import json
import logging
import socket
import threading
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import validate
from tokenizers import Tokenizer

from splitflash.router.api import endpoints, http, intake, tokenize
from splitflash.router.api.responses_reply import ResponsesReply
from splitflash.router.dispatch import collector
from splitflash.router.protocol import limits
from splitflash.router.protocol.errors import ApiError
from tests.router import test_anthropic, test_responses
from tests.support.scripted_router import KEY, scripted_router
from tests.support.server import eventually, user

ORIGIN = {"Origin": "https://app.example"}
PREFLIGHT = {
    "Access-Control-Request-Method": "POST",
    "Access-Control-Request-Headers": "x-api-key,anthropic-version",
}
GENERATING = {
    "/v1/chat/completions": {"messages": user("a")},
    "/v1/responses": {"input": "a"},
    "/v1/messages": {"messages": user("a"), "max_tokens": 4000},
}
COUNTING = {
    "/v1/responses/input_tokens": {"input": "a"},
    "/v1/messages/count_tokens": {"messages": user("a")},
    "/tokenize": {"messages": user("a")},
    "/detokenize": {"tokens": [5]},
}
BODIES = GENERATING | COUNTING
ANTHROPIC_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    404: "not_found_error",
    405: "invalid_request_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("splitflash"), "propagate", True)
    caplog.set_level(logging.INFO, "splitflash")
    return caplog


def num_refusals(api, status):
    labels = {"model_name": "tiny", "status": str(status)}
    return api.state.metrics._registry.get_sample_value("splitflash:requests_refused_total", labels)


@pytest.mark.parametrize("route", BODIES)
def test_each_refusal_has_its_apis_form_and_is_counted_and_readable_by_a_page(
    api, monkeypatch, log, route
):
    def assert_refused(status, method="POST", key=KEY, **content):
        count = num_refusals(api, status)
        content = content or {"json": BODIES[route]}
        # uvicorn closes a connection after a fault, so none is used again.
        headers = ORIGIN | {"x-api-key": key, "Connection": "close"}
        response = api.http.request(method, route, headers=headers, **content)
        assert response.status_code == status
        body = response.json()
        if route.startswith("/v1/messages"):
            assert (body["type"], body["error"]["type"]) == ("error", ANTHROPIC_TYPES[status])
        else:
            assert body.keys() == {"error"}
        assert response.headers["access-control-allow-origin"] == ORIGIN["Origin"]
        assert num_refusals(api, status) == count + 1
        assert f"[{response.headers['x-request-id']}] refused" in log.text

    assert_refused(400, content=b"{")
    assert_refused(400, content=b"[" * 65 + b"]" * 65)
    assert_refused(400, json=BODIES[route] | {"tools": [0] * limits.MAX_JSON_VALUES})
    assert_refused(401, key="sesam")
    assert_refused(404, json=BODIES[route] | {"model": "other"})
    assert_refused(405, method="GET")
    with monkeypatch.context() as patch:
        patch.setattr(limits, "MAX_BODY_BYTES", 5)
        assert_refused(413)
    with monkeypatch.context() as patch:
        patch.setattr(api.state.intake._body_lanes[0], "_max_requests", 0)
        assert_refused(429)
    with monkeypatch.context() as patch:
        patch.setattr(intake, "parse_body", lambda *_: 1 / 0)
        assert_refused(500)
    with monkeypatch.context() as patch:
        patch.setattr(api.state.connections, "admits_request", lambda: False)
        assert_refused(503)


@pytest.mark.parametrize("route", ["/v1/responses", "/v1/messages"])
@pytest.mark.parametrize(
    ("name", "value"),
    [("bad_words", ["a"]), ("stop_regex", "a"), ("mirostat", 2), ("prompt_logprobs", 0)],
)
def test_an_option_that_cannot_be_followed_is_refused_in_every_api(api, route, name, value):
    response = api.http.post(route, json=BODIES[route] | {name: value})
    assert (response.status_code, response.json()["error"]["param"]) == (400, name)


def test_overlong_headers_are_refused_in_the_apis_form(api):
    with socket.create_connection(api.server._socket.getsockname(), timeout=10) as client:
        client.sendall(b"POST /v1/messages HTTP/1.1\r\nA: " + b"a" * 70_000)
        headers, _, body = client.recv(1000).partition(b"\r\n\r\n")
    assert headers.startswith(b"HTTP/1.1 431")
    assert json.loads(body)["type"] == "error"


@pytest.mark.parametrize(
    ("bearer", "api_key", "status"), [(KEY, "x", 200), ("x", KEY, 200), ("x", "", 401)]
)
def test_the_key_may_be_in_either_header(api, bearer, api_key, status):
    headers = {"Authorization": f"Bearer {bearer}", "x-api-key": api_key}
    assert api.http.get("/v1/models", headers=headers).status_code == status


@pytest.mark.parametrize("route", GENERATING)
def test_a_templates_words_stay_out_of_the_log(api, monkeypatch, log, route):
    def refuse(*_):
        raise ApiError("The chat template refused the messages: a secret", "messages")

    monkeypatch.setattr(endpoints, "prepare_unchecked_request", refuse)
    assert "a secret" in api.http.post(route, json=BODIES[route]).text
    assert "template refused" in log.text
    assert "a secret" not in log.text


@pytest.mark.parametrize("route", BODIES)
def test_openapi_describes_the_body(api, route):
    spec = api.http.get("/openapi.json").json()
    schema = spec["paths"][route]["post"]["requestBody"]["content"]["application/json"]["schema"]
    validate(BODIES[route], schema | {"components": spec["components"]})
    assert "model" in spec["components"]["schemas"][schema["$ref"].split("/")[-1]]["properties"]


def test_an_unknown_route_lists_ours(api):
    response = api.http.post("/chat/completions")
    assert response.status_code == 404
    message = response.json()["error"]["message"]
    assert all(f"POST {route}" in message for route in BODIES)
    assert "GET /v1/models" in message


def test_the_model_card_names_the_checkpoint(api):
    (card,) = api.http.get("/v1/models").json()["data"]
    assert card["id"] == "tiny"
    assert Tokenizer.from_file(f"{card['root']}/tokenizer.json")


@pytest.mark.parametrize("route", GENERATING)
def test_a_stream_declares_utf_8(api, route):
    response = api.http.post(route, json=BODIES[route] | {"stream": True})
    assert response.headers["content-type"] == "text/event-stream; charset=utf-8"


def test_a_preflight_needs_no_key_and_passes_only_for_an_allowed_origin(api, log):
    headers = PREFLIGHT | {"x-api-key": ""}
    allowed = api.http.options("/v1/messages", headers=headers | ORIGIN)
    assert allowed.status_code == 200
    assert allowed.headers["access-control-allow-origin"] == ORIGIN["Origin"]
    assert allowed.headers["access-control-allow-headers"] == "x-api-key,anthropic-version"

    other = {"Origin": "https://other.example"}
    for response in (
        api.http.options("/v1/messages", headers=headers | other),
        api.http.get("/v1/models", headers=other),
    ):
        assert "access-control-allow-origin" not in response.headers
    assert "https://other.example. See --allowed-origins" in log.text


def test_no_origin_is_allowed_by_default(tiny, tmp_path):
    with scripted_router(tiny.model, tmp_path) as api:
        for response in (
            api.http.options("/v1/responses", headers=ORIGIN | PREFLIGHT),
            api.http.get("/v1/models", headers=ORIGIN),
        ):
            assert "access-control-allow-origin" not in response.headers


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", GENERATING)
def test_a_hang_up_aborts_the_job(api, route, stream):
    api.say("Hi", ending=None)
    body = json.dumps(BODIES[route] | {"stream": stream})
    head = f"POST {route} HTTP/1.1\r\nx-api-key: {KEY}\r\nContent-Length: {len(body)}\r\n\r\n"
    with socket.create_connection(api.server._socket.getsockname()) as client:
        client.sendall((head + body).encode())
        (job_id,) = eventually(lambda: list(api.worker.jobs))
    eventually(lambda: job_id in api.worker.aborted_ids)


@pytest.mark.parametrize(
    ("route", "module", "name"),
    [
        ("/v1/responses", endpoints, "responses_to_chat"),
        ("/v1/messages", endpoints, "messages_to_chat"),
        ("/v1/responses/input_tokens", tokenize, "responses_to_chat"),
        ("/v1/messages/count_tokens", tokenize, "messages_to_chat"),
        ("/tokenize", tokenize, "_tokenize"),
        ("/detokenize", tokenize, "_detokenize"),
    ],
)
def test_a_large_body_is_worked_on_in_a_lane_that_small_ones_do_not_need(
    api, monkeypatch, route, module, name
):
    work = getattr(module, name)
    small_statuses = []

    def work_after_a_small_request(*arguments):
        monkeypatch.setattr(module, name, work)
        assert threading.current_thread().name.startswith("intake")
        small_statuses.append(api.http.post(route, json=BODIES[route]).status_code)
        return work(*arguments)

    monkeypatch.setattr(module, name, work_after_a_small_request)
    assert api.http.post(route, json=BODIES[route] | {"user": "a" * 2_000_000}).status_code == 200
    assert small_statuses == [200]


@pytest.mark.parametrize("stream", [False, True])
def test_a_large_response_is_written_in_pieces(api, monkeypatch, stream):
    work_by_piece = [{"bytes": 0, "items": 0}]
    add = http._BodyWriter.add
    make_item = ResponsesReply._item

    def count_bytes(writer, fragment):
        work_by_piece[-1]["bytes"] += len(fragment)
        return add(writer, fragment)

    async def begin_next_piece():
        work_by_piece.append({"bytes": 0, "items": 0})
        await asyncio.sleep(0)

    def count_items(*arguments, **keywords):
        work_by_piece[-1]["items"] += 1
        return make_item(*arguments, **keywords)

    for module in (http, collector):
        monkeypatch.setattr(module, "wait_for_turn", begin_next_piece)
    monkeypatch.setattr(http._BodyWriter, "add", count_bytes)
    monkeypatch.setattr(ResponsesReply, "_item", count_items)
    api.say(test_responses.call_text("a") * 300)
    monkeypatch.setattr(api.state, "model", replace(api.model, max_model_len=30_000))
    metadata = {"a": "é" * 1_000_000}
    tools = [{"type": "function", "name": "a"}]
    response = test_responses.respond(api, stream, metadata=metadata, tools=tools)
    assert (response.metadata, len(response.output)) == (metadata, 300)
    assert max(piece["bytes"] for piece in work_by_piece) < 200 << 10
    assert max(piece["items"] for piece in work_by_piece) <= 100


@pytest.mark.parametrize("length", [5, 100_000])
def test_only_a_large_list_of_tokens_or_its_text_comes_in_chunks(api, length):
    tokenized = api.http.post("/tokenize", json={"prompt": "a" * length})
    detokenized = api.http.post("/detokenize", json={"tokens": tokenized.json()["tokens"]})
    assert detokenized.json() == {"prompt": "a" * length}
    for response in (tokenized, detokenized):
        assert ("content-length" in response.headers) == (length == 5)


def test_tokenize_gives_the_tokenizers_own_tokens_and_detokenize_the_text(api):
    root = api.http.get("/v1/models").json()["data"][0]["root"]
    text = "Grüße<|im_end|> " * 1000  # A client may count what is too long to be a prompt.
    expected = Tokenizer.from_file(f"{root}/tokenizer.json").encode(text)
    reply = api.http.post("/tokenize", json={"prompt": text, "return_token_strs": True}).json()
    assert reply == {
        "count": len(expected.ids),
        "max_model_len": 4096,
        "tokens": expected.ids,
        "token_strs": expected.tokens,
    }
    assert api.http.post("/detokenize", json={"tokens": expected.ids}).json() == {"prompt": text}


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": [test_responses.CHAT_TOOL], "logprobs": True},
        {"add_generation_prompt": False},
        {"chat_template_kwargs": {"enable_thinking": False}},
    ],
)
def test_tokenize_gives_the_prompt_of_a_chat(api, fields):
    body = {"messages": user("a")} | fields
    token_ids = api.http.post("/tokenize", json=body).json()["tokens"]
    api.job_for("/v1/chat/completions", body | {"logprobs": False})
    assert token_ids == api.jobs[-1].prompt_token_ids


@pytest.mark.parametrize("stream", [False, True])
def test_return_token_ids_gives_the_prompts_ids_once_and_where_vllm_has_them(api, stream):
    def chunks_of(resource, **fields):
        options = {"model": "tiny", "stream": stream, "extra_body": {"return_token_ids": True}}
        with resource.with_streaming_response.create(**options, **fields) as response:
            lines = [line.removeprefix("data: ") for line in response.iter_lines()]
        return [json.loads(line) for line in lines if line.startswith("{")]

    first, *others = chunks_of(api.openai.chat.completions, messages=user("a" * 2000))
    assert first["prompt_token_ids"] == api.jobs[-1].prompt_token_ids
    assert not any("prompt_token_ids" in chunk for chunk in others)

    prompts = [[5] * 2000, [6, 7]]
    chunks = chunks_of(api.openai.completions, prompt=prompts)
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    given = [
        (each["index"], each["prompt_token_ids"]) for each in choices if "prompt_token_ids" in each
    ]
    assert sorted(given) == list(enumerate(prompts))


@pytest.mark.parametrize(
    ("route", "body", "words"),
    [
        ("/tokenize", {}, "either prompt or messages"),
        ("/tokenize", {"prompt": "a", "messages": user("a")}, "either prompt or messages"),
        ("/tokenize", {"prompt": "a" * 7_000_000}, "too long"),
        ("/tokenize", {"prompt": "a" * (limits.MAX_COUNTED_TOKENS + 1)}, "262145 tokens > 262144"),
        ("/tokenize", {"messages": user("a") * 5000}, "too long"),
        ("/detokenize", {"tokens": [2**70]}, "token ids go from 0"),
        ("/detokenize", {"tokens": [-1]}, "tokens.0"),
    ],
)
def test_what_cannot_be_converted_is_refused(api, route, body, words):
    response = api.http.post(route, json=body)
    assert response.status_code == 400
    assert words in response.json()["error"]["message"]


AGENT_BODIES = {
    "/v1/responses": {
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "a"}]},
            {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "a"}]},
            {"type": "function_call", "call_id": "a", "name": "heat", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "a", "output": "a"},
        ],
        "tools": [{"type": "namespace", "name": "a", "tools": [test_responses.TOOL]}],
        "tool_choice": {"type": "function", "namespace": "a", "name": "heat"},
        "text": {"format": {"type": "text"}, "verbosity": "medium"},
        "metadata": {"a": "a"},
        "seed": 1,
        "stream": True,
    },
    "/v1/messages": {
        "messages": test_anthropic.assistant(
            [
                {"type": "thinking", "thinking": "", "signature": "splitflash:YQ=="},
                {"type": "tool_use", "id": "a", "name": "heat", "input": {}},
            ]
        )
        + user([test_anthropic.FAILED]),
        "system": [test_anthropic.text_block("a")],
        "tools": [test_anthropic.TOOL],
        "tool_choice": {"type": "any"},
        "thinking": {"type": "enabled", "budget_tokens": 5},
        "max_tokens": 200,
    },
}
ONE_IN_FIVE = st.sampled_from([False] * 4 + [True])
ODD_VALUES = [None, True, -1, 2**70, 0.5, "", "splitflash:é", [], [[]], {}, {"type": []}]


def with_one_odd_value(data, value, is_root=False):
    if not isinstance(value, dict | list) or not value or (not is_root and data.draw(ONE_IN_FIVE)):
        return data.draw(st.sampled_from(ODD_VALUES))
    value = value.copy()
    key = data.draw(st.sampled_from(list(value if isinstance(value, dict) else range(len(value)))))
    value[key] = with_one_odd_value(data, value[key])
    return value


@pytest.mark.parametrize("route", AGENT_BODIES)
@settings(max_examples=60)
@given(data=st.data())
def test_an_odd_value_anywhere_is_served_or_refused(api, route, data):
    body = with_one_odd_value(data, AGENT_BODIES[route], is_root=True)
    assert api.http.post(route, json=body).status_code in (200, 400)
