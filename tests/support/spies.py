"""Watches a rig's drafter. Missing draft KV changes no output, but always changes its logits."""


class DraftSpy:
    """Records the drafter's logits by request and position."""

    def __init__(self, rig):
        runner = rig.decode.engine.runner
        self.logits, self._ids = {}, {}
        self._proposer, self._run = runner.proposer, runner.run
        runner.proposer, runner.run = self, self.run

    def run(self, plan):
        self._ids |= {join.slot: join.job.id for join in plan.joins}
        return self._run(plan)

    def propose(self, anchors, cache, batch, width):
        logits = self._proposer.propose(anchors, cache, batch, width)
        starts = batch.positions[batch.query_starts[:-1]].tolist()
        for slot, start, rows in zip(batch.slots.tolist(), starts, logits, strict=True):
            if slot in self._ids:
                self.logits[self._ids[slot], start] = rows.clone()
        return logits

    def of(self, result):
        """For each step that emitted tokens. Overlap may have run one more."""
        position, steps = len(result.job.prompt), []
        for count in result.trace:
            steps.append(self.logits[result.job.id, position])
            position += count
        return steps
