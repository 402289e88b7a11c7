"""One engine, with no roles. A step is plan (`scheduler`), launch (`runner`) and commit."""
