"""This module defines `LLM`, which generates in the caller's process with vLLM's interface."""

import dataclasses
import itertools
import json
import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from numbers import Integral
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from splitflash.config.load import load_config
from splitflash.config.speculative_config import parse_speculative_config
from splitflash.offline.engine import LocalEngine
from splitflash.offline.outputs import RequestOutput, make_request_output
from splitflash.offline.progress import ProgressBar
from splitflash.offline.sampling_params import SamplingParams, chat_body, completion_body
from splitflash.offline.settings import single_worker_config
from splitflash.router.protocol.chat import RequestBody
from splitflash.router.protocol.errors import ApiError
from splitflash.router.text.input_processor import PreparedRequest, prepare_request

log = logging.getLogger(__name__)

Prompt = str | list[int] | Mapping[str, Any]
"""A prompt is text, token ids, `{"prompt": text}` or `{"prompt_token_ids": token_ids}`."""
Conversation = Sequence[Mapping[str, Any]]
"""A conversation is a list of messages, as in OpenAI's chat API."""
OneOrManyParams = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """Loads a model and its drafter, and answers lists of prompts with the server's own engine."""

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        *,
        draft: str | os.PathLike[str] | None = None,
        speculative_config: Mapping[str, Any] | None = None,
        config: str | os.PathLike[str] | None = None,
        **settings: Any,
    ) -> None:
        """Load the model, or raise a `SetupError` that says what stands in the way.

        The named arguments mean what `splitflash serve`'s flags of the same names do. Any other
        keyword is a setting, with a dict for a section: `kv_cache={"max_tokens": 8192}`. vLLM's
        usual keywords, such as `max_num_seqs`, are taken too.
        """
        if speculative_config is not None:
            settings |= parse_speculative_config(json.dumps(speculative_config, default=os.fspath))
        if model is not None:
            settings["model"] = os.fspath(model)
        if draft is not None:
            settings["speculative.model"] = os.fspath(draft)
        settings = _with_paths_as_text(settings)
        config_file = None if config is None else Path(config)
        self._engine = LocalEngine(single_worker_config(load_config(config_file, settings)))
        self._model = self._engine.model
        self._request_serials = itertools.count()

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: OneOrManyParams = None,
        *,
        use_tqdm: bool = True,
        priority: Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        """Continue one prompt or many, with no chat template. The outputs are in the same order.

        `sampling_params` is one for all prompts, or a list with one for each. An invalid prompt
        raises before any is run. `use_tqdm` shows a progress bar, if stderr is a terminal.
        `priority` has a number for each prompt, and the lowest is served first.
        """

        def make_body(prompt: Prompt, params: SamplingParams) -> RequestBody:
            return completion_body(params, _text_or_token_ids(prompt))

        requests = self._prepare(_list_prompts(prompts), sampling_params, make_body, "prompts")
        if priority is not None:
            requests = _with_priorities(requests, priority)
        return self._run(requests, show_progress=use_tqdm)

    def chat(
        self,
        messages: Conversation | Iterable[Conversation],
        sampling_params: OneOrManyParams = None,
        *,
        use_tqdm: bool = True,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answer one conversation or many through the model's chat template, as `generate` does.

        An output's text is all that the model wrote: reasoning and tool calls are not parsed out.
        """

        def make_body(conversation: Conversation, params: SamplingParams) -> RequestBody:
            return chat_body(
                params,
                messages=conversation,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                tools=tools,
                chat_template_kwargs=chat_template_kwargs,
            )

        conversations = _list_conversations(messages)
        requests = self._prepare(conversations, sampling_params, make_body, "conversations")
        return self._run(requests, show_progress=use_tqdm)

    def get_default_sampling_params(self) -> SamplingParams:
        """Return what is used when no parameters are given: the model's generation config."""
        params = SamplingParams(**self._model.default_sampling)
        if self._model.default_max_tokens:
            params.max_tokens = None  # The model's limit then applies, as far as it fits.
        return params

    def _prepare(
        self,
        inputs: list[Any],
        sampling_params: OneOrManyParams,
        make_body: Callable[[Any, SamplingParams], RequestBody],
        inputs_name: str,
    ) -> list[PreparedRequest]:
        """Make a request of each prompt or conversation. An error names the index at fault."""
        if sampling_params is None:
            sampling_params = self.get_default_sampling_params()
        all_params = _list_params(sampling_params, len(inputs), inputs_name)
        requests = []
        for index, (each_input, params) in enumerate(zip(inputs, all_params, strict=True)):
            try:
                body = make_body(each_input, params)
                request = prepare_request(self._model, body, str(next(self._request_serials)))
            except (ApiError, ValueError) as error:
                raise ValueError(f"{inputs_name}[{index}]: {error}") from None
            except TypeError as error:
                raise TypeError(f"{inputs_name}[{index}]: {error}") from None
            # As in vLLM, an output is all the text that the model wrote.
            requests.append(dataclasses.replace(request, new_parser=None))
        return requests

    def _run(self, requests: list[PreparedRequest], *, show_progress: bool) -> list[RequestOutput]:
        outputs_by_id = {}
        progress = ProgressBar(len(requests), enabled=show_progress)
        # The worker holds only a few batches at a time, so it cannot order all the requests itself.
        in_order = sorted(requests, key=lambda request: request.jobs[0].priority)
        with progress, closing(self._engine.run(in_order)) as ended_requests:
            for state in ended_requests:
                if state.error:
                    # Raising would throw away the answers to all the other prompts.
                    log.warning("[%s] has failed: %s", state.request.id, state.error)
                output = make_request_output(self._model, state)
                outputs_by_id[output.request_id] = output
                progress.advance(sum(len(answer.token_ids) for answer in output.outputs))
        return [outputs_by_id[request.id] for request in requests]


def _with_priorities(
    requests: list[PreparedRequest], priorities: Sequence[int]
) -> list[PreparedRequest]:
    if len(priorities) != len(requests):
        raise ValueError(f"There are {len(requests)} prompts, but {len(priorities)} priorities.")
    if not all(isinstance(priority, Integral) for priority in priorities):
        raise TypeError("priority must be a list of integers.")
    prioritized = []
    for request, priority in zip(requests, priorities, strict=True):
        jobs = [replace(job, priority=int(priority)) for job in request.jobs]
        prioritized.append(dataclasses.replace(request, jobs=jobs))
    return prioritized


def _with_paths_as_text(settings: dict[str, Any]) -> dict[str, Any]:
    """Let a setting such as `kv_cache.disk_path` be a `Path`, as `model` may be."""
    converted = {}
    for key, value in settings.items():
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        elif isinstance(value, dict):
            value = _with_paths_as_text(value)
        converted[key] = value
    return converted


def _list_prompts(prompts: Any) -> list[Any]:
    """Tell one prompt from many, and return a list either way."""
    if hasattr(prompts, "tolist"):  # This is an array of numpy or torch, or a column of pandas.
        prompts = prompts.tolist()
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    items = list(prompts)
    is_one_list_of_token_ids = bool(items) and isinstance(items[0], Integral)
    return [items] if is_one_list_of_token_ids else items


def _text_or_token_ids(prompt: Any) -> Any:
    if isinstance(prompt, Mapping) and set(prompt) in ({"prompt"}, {"prompt_token_ids"}):
        (prompt,) = prompt.values()
    if hasattr(prompt, "tolist"):
        prompt = prompt.tolist()
    if isinstance(prompt, str):
        return prompt
    if isinstance(prompt, Sequence) and all(isinstance(each, Integral) for each in prompt):
        return prompt
    raise TypeError(
        "A prompt is a string, a list of token ids, or a dict whose one key is `prompt` or "
        "`prompt_token_ids`. For messages, use `chat`."
    )


def _list_conversations(messages: Any) -> list[Any]:
    """Tell one conversation from many, and return a list either way."""
    if isinstance(messages, str | Mapping) or not isinstance(messages, Iterable):
        raise TypeError(
            '`chat` takes a list of messages, such as [{"role": "user", "content": "Hello"}], '
            "or a list of such lists."
        )
    items = list(messages)
    is_one_conversation = bool(items) and isinstance(items[0], Mapping)
    return [items] if is_one_conversation else items


def _list_params(sampling_params: Any, num_inputs: int, inputs_name: str) -> list[SamplingParams]:
    """Return the parameters of each input."""
    if isinstance(sampling_params, SamplingParams):
        return [sampling_params] * num_inputs
    if not isinstance(sampling_params, Sequence) or not all(
        isinstance(params, SamplingParams) for params in sampling_params
    ):
        raise TypeError("sampling_params must be a splitflash.SamplingParams, or a list of them.")
    if len(sampling_params) != num_inputs:
        raise ValueError(
            f"There are {num_inputs} {inputs_name}, but {len(sampling_params)} sampling_params."
        )
    return list(sampling_params)
