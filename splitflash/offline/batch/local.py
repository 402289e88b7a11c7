"""This module answers a batch's lines with a model that it loads into this process."""

from collections.abc import Callable, Iterator
from contextlib import closing

import msgspec

from splitflash.config.schema import Config
from splitflash.offline.batch.input_file import BODY_TYPES, InputLine
from splitflash.offline.batch.output_file import Response
from splitflash.offline.engine import LocalEngine
from splitflash.router.api.endpoints import new_reply, prepare_checked_body
from splitflash.router.api.fragments import encode_fragments
from splitflash.router.protocol.errors import ApiError
from splitflash.router.protocol.parsing import parse_body
from splitflash.router.text.input_processor import PreparedRequest


class LocalBackend:
    """Gives each line the response that a server with the same settings would."""

    def __init__(self, config: Config, concurrency: int | None) -> None:
        self.engine = LocalEngine(config)
        self._concurrency = concurrency

    def answer(
        self, lines: list[InputLine], on_response: Callable[[InputLine, Response], None]
    ) -> None:
        model = self.engine.model
        lines_by_request_id: dict[str, InputLine] = {}

        def prepare_lines() -> Iterator[PreparedRequest]:
            for line in lines:
                try:
                    body = parse_body(line.body, BODY_TYPES[line.url])
                    request = prepare_checked_body(model, body, line.id)
                except ApiError as error:
                    on_response(line, Response(error.status, error.body()))
                else:
                    lines_by_request_id[request.id] = line
                    yield request

        with closing(self.engine.run(prepare_lines(), self._concurrency)) as ended_requests:
            for state in ended_requests:
                line = lines_by_request_id.pop(state.request.id)
                if state.error:
                    on_response(line, Response(state.error.status, state.error.body()))
                else:
                    reply = new_reply(model, state.request, state.processor).whole_reply()
                    reply = msgspec.json.decode(b"".join(encode_fragments(reply)))
                    on_response(line, Response(200, reply))
