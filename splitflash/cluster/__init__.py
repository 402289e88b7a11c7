"""Holds all that needs Ray: placing, starting, supervising and ending worker processes."""

import os

# By default Ray drops a worker's log line if another worker's looks alike. Ray reads this variable
# when it is imported, so it is set here, before any module of this package imports Ray.
os.environ.setdefault("RAY_DEDUP_LOGS", "0")
# A thread that is still starting a worker at shutdown would otherwise start a new, default Ray.
os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"
