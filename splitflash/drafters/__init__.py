"""Drafters: one interface (`base`), a file for each family, and the bundled checkpoint."""
