"""This package implements `splitflash train-draft`, which trains a drafter for a target model.

A run has two phases, which `run.py` calls in turn:

1. `generation_phase.py` has the target answer prompts. Each answer is stored in the corpus with the
   target's aux hidden states.
2. `training_phase.py` distills the target (the teacher) into a drafter (the student) on that
   corpus. The target's layers do not run in this phase.

Both phases save their progress in the run folder, so that an interrupted run can be resumed.
"""
