"""Runs the `splitflash` command with answers that a test can dictate.

SmolLM2 is too weak to choose a tool. So while a test has scripted answers, each request takes the
next one. The request's own grammar must allow that answer, as it would have to for a better model.
A grammar of just those tokens then takes its place, and the real workers generate them.
With no answer left, the server is the product as it is.
"""

import json
import os
from pathlib import Path

from msgspec.structs import replace

from splitflash import cli
from splitflash.engine.sampling.grammar import Grammar
from splitflash.messages import Constraints
from splitflash.router.protocol.errors import ApiError
from splitflash.router.text import input_processor
from splitflash.router.text.jobs import make_jobs


class Script:
    """Holds the answers to come, and the prompts that took one. Test and server share its file."""

    def __init__(self, path):
        self.path = Path(path)

    def set_answers(self, *answers):
        self.path.write_text(json.dumps({"answers": answers, "prompts": []}))

    def take_answer(self, prompt):
        state = self._read()
        state["prompts"].append(prompt)
        answer = state["answers"].pop(0)
        self.path.write_text(json.dumps(state))
        return answer

    @property
    def answers(self):
        return self._read()["answers"]

    @property
    def prompts(self):
        return self._read()["prompts"]

    def _read(self):
        return json.loads(self.path.read_text())


def make_scripted_jobs(model, *arguments, **keywords):
    jobs = make_jobs(model, *arguments, **keywords)
    script = Script(os.environ["SCRIPT_FILE"])
    if not script.answers:
        return jobs

    (job,) = jobs
    answer = script.take_answer(model.tokenizer.decode(job.prompt_token_ids, skip_special=False))
    token_ids = model.tokenizer.encode(answer, add_special_tokens=False)
    if job.grammar:
        check_grammar_allows(model, job.grammar, token_ids)
    only_these_tokens = "start: " + " ".join(f"<[{token_id}]>" for token_id in token_ids)
    constraints = replace(job.constraints or Constraints(), grammar=only_these_tokens)
    return [replace(job, constraints=constraints)]


def check_grammar_allows(model, source, token_ids):
    """Refuse the request unless a worker's masks would let these tokens through, and then EOS."""
    grammar = Grammar(model.vocabulary, source)
    for position, token_id in enumerate([*token_ids, model.vocabulary.eos_token_ids[0]]):
        mask = int.from_bytes(grammar.compute_mask(), "little")
        if not mask >> token_id & 1:
            text = model.tokenizer.decode([*token_ids[:position], token_id], skip_special=False)
            raise ApiError(f"The grammar forbids the script at the end of {text!r}.")
        grammar.accept_tokens([token_id])


if __name__ == "__main__":
    input_processor.make_jobs = make_scripted_jobs
    cli.main()
