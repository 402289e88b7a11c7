"""From a model and prompts to a drafter: the model writes a corpus, and a student learns it."""
