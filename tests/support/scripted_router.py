"""This module runs the real router in this process, in front of a worker that says a given text."""

import asyncio
import contextlib
from pathlib import Path

import anthropic
import httpx
import httpx2
import openai

from splitflash.assembly.deployment import resolve
from splitflash.assembly.models import find_models
from splitflash.assembly.served_model import served_model
from splitflash.config.load import load_config
from splitflash.messages import JobOutput, PrefillStats, Submit
from splitflash.router.server import HttpServer
from splitflash.wire import Keys
from tests.support.checkpoints import EOS, edited_copy
from tests.support.scripted_workers import add_worker

KEY = "sesame"
NUM_CACHED_TOKENS = 16
# This template thinks and calls in the Hermes format, and shows all that it is given.
AGENT_TEMPLATE = (
    "{% if tools %}<|im_start|>system\n<tools>{{ tools|tojson }}</tools><|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
    "{% if m.tool_call_id %}{{ m.tool_call_id }}: {% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}\n<tool_call>\n"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments|tojson }}}'
    "\n</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if reasoning_effort %}[{{ reasoning_effort }}]{% endif %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)


class ScriptedRouter:
    """Answers every job with `answer`, a token at a time, and then as `ending` says.

    `ending` is "stop", "error", or None for a job that never ends. `jobs` has every job so far.
    """

    def __init__(self, server, model):
        self.server = server
        self.model = model
        self.state = server._state
        self.jobs = []
        self.say("Hi.")
        self.http = httpx.Client(
            base_url=server.url, headers={"x-api-key": KEY}, trust_env=False, timeout=60
        )
        options = {"api_key": KEY, "max_retries": 0, "http_client": httpx2.Client(trust_env=False)}
        # With this option, an SDK checks every reply and event against its own types.
        options["_strict_response_validation"] = True
        self.openai = openai.OpenAI(base_url=f"{server.url}/v1", **options)
        self.anthropic = anthropic.Anthropic(base_url=server.url, timeout=60, **options)

        adding = add_worker(self.state.dispatcher, "decode-0")
        self.worker = asyncio.run_coroutine_threadsafe(adding, server._loop).result()
        self._send_to_worker = self.worker.send
        self.worker.send = self._on_messages
        self.state.model = model

    def say(self, answer, ending="stop"):
        self._answer = answer
        self._ending = ending

    @property
    def prompt(self):
        """This is the last job's prompt."""
        return self.model.tokenizer.decode(self.jobs[-1].prompt_token_ids, skip_special=False)

    def job_for(self, route, body):
        """Return all that a worker is told of this request, but for its random id and seed."""
        response = self.http.post(route, json=body)
        assert response.status_code == 200, response.text
        job = self.jobs[-1]
        sampling = job.sampling
        options = (sampling.temperature, sampling.top_p, sampling.top_k, job.cache_salt)
        return self.prompt, job.max_tokens, job.constraints, options

    def _on_messages(self, *messages):
        self._send_to_worker(*messages)
        for message in messages:
            if isinstance(message, Submit):
                self.jobs.append(message.job)
                asyncio.get_running_loop().call_soon(self._run, message.job)

    def _run(self, job):
        token_ids = self.model.tokenizer.encode(self._answer, add_special_tokens=False)
        if self._ending == "stop":
            token_ids.append(EOS)
        stats = PrefillStats("local", NUM_CACHED_TOKENS, queue_s=0.0, prefill_s=0.0)
        for count, token_id in enumerate(token_ids[: job.max_tokens], start=1):
            reason = "stop" if token_id == EOS else "length" if count == job.max_tokens else None
            if reason:
                self.worker.jobs.pop(job.id, None)
            self.worker.emit(JobOutput(job.id, [token_id], reason, stats if count == 1 else None))
        if self._ending == "error":
            self.worker.jobs.pop(job.id, None)
            self.worker.emit(JobOutput(job.id, [], "error", error="it is too slow to follow"))


@contextlib.contextmanager
def scripted_router(tiny_model, folder, settings=None):
    """Serve a copy of the tiny model, which has a token for each byte, as `tiny`."""
    folder = Path(edited_copy(tiny_model, folder, max_position_embeddings=4096))
    (folder / "chat_template.jinja").write_text(AGENT_TEMPLATE)
    flags = {"model": str(folder), "speculative.model": "none", "served_model_name": "tiny"}
    config = load_config(flags=flags | {"port": 0, "api_key": KEY} | (settings or {}))
    models = find_models(config)
    model = served_model(config, models, resolve(config, models))
    with HttpServer(config, Keys.generate(), on_gone=lambda name: None) as server:
        router = ScriptedRouter(server, model)
        with router.http, router.openai, router.anthropic:
            yield router
