"""Holds all that needs Ray: placing, starting, supervising and ending worker processes."""

import os

# By default Ray drops a worker's log line if another worker's looks alike. Ray reads this variable
# when it is imported, so it is set here, before any module of this package imports Ray.
os.environ.setdefault("RAY_DEDUP_LOGS", "0")
