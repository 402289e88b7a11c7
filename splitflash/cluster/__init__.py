"""From settings to running workers: resolving, placing and supervising them with Ray."""
