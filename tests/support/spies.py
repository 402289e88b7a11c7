"""Watches a rig's models. Missing draft KV changes no output, but always changes draft logits."""

import torch

from splitflash.models.cache_groups import DRAFT_KV


def on_each_plan(worker, callback):
    """Call `callback(plan)` just before the worker's model runner runs each plan."""
    runner = worker.engine.runner
    run = runner.run

    def watched_run(plan, grammars=None):
        callback(plan)
        return run(plan, grammars)

    runner.run = watched_run


class DraftSpy:
    """Records the drafter's logits by job and by the anchor's position.

    With `always_unsure`, the engine is told that the drafter has no confidence in any draft.
    """

    def __init__(self, rig, always_unsure=False):
        self._always_unsure = always_unsure
        self.logits = {}
        self._job_ids = {}  # by request slot
        proposer = rig.decode.engine.runner.proposer
        self._propose = proposer.propose
        proposer.propose = self._spying_propose
        on_each_plan(rig.decode, self._note_new_requests)

    def of(self, result):
        """Return the logits of each step that yielded tokens. Overlap may have run one more."""
        position = len(result.job.prompt_token_ids)
        steps = []
        for num_tokens in result.trace:
            steps.append(self.logits[result.job.id, position])
            position += num_tokens
        return steps

    def _note_new_requests(self, plan):
        for request in plan.new_requests:
            self._job_ids[request.slot] = request.job.id

    def _spying_propose(self, anchors, caches, num_draft_tokens):
        metadata = caches[DRAFT_KV].metadata
        slots = metadata.request_slots.tolist()
        positions = metadata.positions[metadata.query_start_loc[:-1]].tolist()
        proposal = self._propose(anchors, caches, num_draft_tokens)
        last_drafts = None
        parts = []
        while True:
            part = proposal.send(last_drafts)
            parts.append(part.logits.clone())
            for slot, position, logits in zip(slots, positions, torch.cat(parts, 1), strict=True):
                if slot in self._job_ids:  # otherwise it is padding
                    self.logits[self._job_ids[slot], position] = logits
            if self._always_unsure:
                part = part._replace(confidence=torch.zeros(len(slots)))
            last_drafts = yield part


def logits_of(rig, prompt):
    """Return the target's logits at every position, as the engine computes them chunk by chunk."""
    runner = rig.decode.engine.runner
    model = runner.model
    hidden_states = []

    class Spy:
        logits = staticmethod(model.logits)

        def __call__(self, *args):
            hidden_states.append(model(*args)[0].clone())
            return hidden_states[-1:]

    runner.model = Spy()
    rig.generate(prompt, 1)
    return model.logits(torch.cat(hidden_states))
