"""Watches a rig's drafter. Missing draft KV changes no output, but always changes its logits."""

import torch


class DraftSpy:
    """Records the drafter's logits by request and position."""

    def __init__(self, rig):
        runner = rig.decode.engine.runner
        self.logits, self._ids = {}, {}
        self._propose, self._run = runner.proposer.propose, runner.run
        runner.proposer.propose, runner.run = self.propose, self.run

    def run(self, plan):
        self._ids |= {join.slot: join.job.id for join in plan.joins}
        return self._run(plan)

    def propose(self, anchors, cache, batch, width):
        starts = batch.positions[batch.query_start_loc[:-1]].tolist()
        proposal, draft, guessed = self._propose(anchors, cache, batch, width), None, []
        while True:
            guess = proposal.send(draft)
            guessed.append(guess.logits.clone())
            blocks = zip(
                batch.request_slots.tolist(), starts, torch.cat(guessed, dim=1), strict=True
            )
            for slot, start, logits in blocks:
                if slot in self._ids:
                    self.logits[self._ids[slot], start] = logits
            draft = yield guess

    def of(self, result):
        """For each step that emitted tokens. Overlap may have run one more."""
        position, steps = len(result.job.prompt_token_ids), []
        for count in result.trace:
            steps.append(self.logits[result.job.id, position])
            position += count
        return steps


def logits_of(rig, prompt):
    """For every position, as the engine computes them chunk by chunk."""
    runner, states = rig.decode.engine.runner, []
    model = runner.model

    class Spy:
        logits = staticmethod(model.logits)

        def __call__(self, *args):
            states.append(model(*args)[0].clone())
            return states[-1:]

    runner.model = Spy()
    rig.generate(prompt, 1)
    return model.logits(torch.cat(states))
