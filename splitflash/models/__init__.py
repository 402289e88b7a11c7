"""Target models: finding a checkpoint, describing it, loading it and running it."""
