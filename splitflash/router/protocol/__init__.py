"""This package defines what a client may send, and the error that it gets for anything else."""
