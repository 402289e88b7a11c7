"""This package sends jobs to workers, and moves them to another when a worker is lost.

`dispatcher` is the way in. It asks `registry` for workers, and `balancer` ranks them.
"""
