"""Defines the settings (`schema`), and builds them from a YAML file and flags (`load`)."""
