"""The settings: what they are (`schema`), and how a file and flags add up to them (`load`)."""
