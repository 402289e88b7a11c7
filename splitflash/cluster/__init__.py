"""From settings to running workers: resolving, placing and supervising them with Ray."""

import os

# Ray reads this as it is imported. It would drop a worker's log line if another's looked alike.
os.environ.setdefault("RAY_DEDUP_LOGS", "0")
