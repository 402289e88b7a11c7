"""Keeps cached pages in host memory and on disk, and brings them back. See docs/cache-tiers.md."""
