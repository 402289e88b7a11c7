"""This module takes a request from its body's bytes to its jobs, off the event loop.

Work is sorted by size into lanes, each with its own few threads. So a small request never waits
for a large one, and the event loop has few threads to share the GIL with.
"""

import asyncio
import copy
import logging
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from fastapi import Request

from splitflash.config.schema import Router
from splitflash.router.api.bodies import BodyReader
from splitflash.router.api.endpoints import GenerationBody, prepare_body
from splitflash.router.protocol.chat import ChatRequest
from splitflash.router.protocol.errors import ApiError
from splitflash.router.protocol.parsing import BodyT, parse_body
from splitflash.router.protocol.translation import errors_in_terms_of
from splitflash.router.text.grammars.request import RequestGrammar, check_grammar
from splitflash.router.text.input_processor import PreparedRequest
from splitflash.router.text.served_model import ServedModel

log = logging.getLogger(__name__)

ResultT = TypeVar("ResultT")

# Each lane has the largest size that it takes, in bytes, and its number of threads.
_BODY_LANES = [(8 << 10, 2), (64 << 10, 2), (1 << 20, 2), (math.inf, 1)]
# A small grammar may be slow too, so no grammar is compiled in a lane for bodies.
_GRAMMAR_LANES = [(4 << 10, 2), (32 << 10, 1), (math.inf, 1)]
_MIN_WAITING_PER_LANE = 1024
_MAX_KNOWN_GRAMMARS = 128


class Lane:
    """Runs work on a few threads of its own, in order of arrival."""

    def __init__(self, max_bytes: float, num_threads: int, max_waiting: int) -> None:
        self.max_bytes = max_bytes
        self._max_requests = num_threads + max_waiting
        self._num_requests = 0
        self._free_threads = asyncio.Semaphore(num_threads)
        self._executor = ThreadPoolExecutor(num_threads, thread_name_prefix="intake")

    async def run(self, work: Callable[[], ResultT], http_request: Request) -> ResultT:
        """Return the work's result. It is not begun if the client hangs up while it waits."""
        if self._num_requests >= self._max_requests:
            raise ApiError("Too many requests wait to be parsed. Try again shortly.", status=429)
        has_to_wait = self._free_threads.locked()
        self._num_requests += 1
        try:
            async with self._free_threads:
                if has_to_wait and await http_request.is_disconnected():
                    raise ApiError("The client hung up.")
                loop = asyncio.get_running_loop()
                result = await loop.run_in_executor(self._executor, _result_or_refusal, work)
        finally:
            self._num_requests -= 1
        if isinstance(result, ApiError):
            # Raising the one in this frame would make a cycle, which would hold the caller's data.
            raise copy.copy(result)
        return result


def _result_or_refusal(work: Callable[[], ResultT]) -> ResultT | ApiError:
    try:
        return work()
    except ApiError as error:
        # A copy has no traceback. So all that was parsed is freed now, and on this thread.
        return copy.copy(error)


class Intake:
    """Reads, parses and prepares requests. It must be used from one event loop."""

    def __init__(self, settings: Router) -> None:
        max_waiting = max(settings.max_queue, _MIN_WAITING_PER_LANE)
        self.bodies = BodyReader(settings.client_timeout_s, max_waiting)
        self._log_prompts = settings.log_prompts
        self._body_lanes = [Lane(*lane, max_waiting) for lane in _BODY_LANES]
        self._grammar_lanes = [Lane(*lane, max_waiting) for lane in _GRAMMAR_LANES]
        # These grammars have passed their check. The one that was used longest ago is first.
        self._known_grammars: dict[str, None] = {}

    async def parse(self, http_request: Request, body_type: type[BodyT]) -> BodyT:
        """Return the body of a request that generates nothing."""
        return await self.answer(http_request, body_type, lambda body: body)

    async def answer(
        self, http_request: Request, body_type: type[BodyT], work: Callable[[BodyT], ResultT]
    ) -> ResultT:
        """Return what `work` makes of a request's body. It runs in that body's lane."""
        async with self.bodies.read(http_request) as data:
            lane = _choose_lane(self._body_lanes, len(data))
            return await lane.run(lambda: work(parse_body(bytes(data), body_type)), http_request)

    async def prepare(
        self,
        http_request: Request,
        body_type: type[GenerationBody],
        model: ServedModel,
        request_id: str,
    ) -> PreparedRequest:
        """Return a request that has passed every check, or raise its `ApiError`."""
        async with self.bodies.read(http_request) as data:
            lane = _choose_lane(self._body_lanes, len(data))
            work = partial(self._parse_and_prepare, data, body_type, model, request_id)
            request = await lane.run(work, http_request)
            if request.grammar:
                with errors_in_terms_of(body_type):
                    await self._check_grammar(model, request.grammar, http_request)
            return request

    def _parse_and_prepare(
        self, data: bytearray, body_type: type[GenerationBody], model: ServedModel, request_id: str
    ) -> PreparedRequest:
        request = prepare_body(model, parse_body(bytes(data), body_type), request_id)
        if isinstance(request.body, ChatRequest):
            # Otherwise the event loop would free them, as the request ends.
            request.body.messages = []
        if self._log_prompts:
            for job in request.jobs:
                prompt_text = model.tokenizer.decode(job.prompt_token_ids, skip_special=False)
                log.info("[%s] prompt: %r", job.id, prompt_text)
        return request

    async def _check_grammar(
        self, model: ServedModel, grammar: RequestGrammar, http_request: Request
    ) -> None:
        def check_unless_known() -> None:
            # An equal grammar may have passed while this one waited.
            if grammar.source not in self._known_grammars:
                check_grammar(model, grammar)

        if grammar.source not in self._known_grammars:
            lane = _choose_lane(self._grammar_lanes, len(grammar.source))
            await lane.run(check_unless_known, http_request)
        self._known_grammars.pop(grammar.source, None)
        self._known_grammars[grammar.source] = None
        if len(self._known_grammars) > _MAX_KNOWN_GRAMMARS:
            del self._known_grammars[next(iter(self._known_grammars))]


def _choose_lane(lanes: list[Lane], num_bytes: int) -> Lane:
    return next(lane for lane in lanes if num_bytes <= lane.max_bytes)
