"""Drafters: one interface (`base`), the DFlash family, and the bundled starter checkpoint."""
