"""Chooses workers for jobs, and sees each job through."""
