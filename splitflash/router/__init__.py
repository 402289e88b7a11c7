"""The router serves the HTTP API, turns text into jobs and tokens into text, and picks workers.

It runs no model. Each part imports only from those listed after it:

- `server` runs the app on a thread of its own.
- `api` has the routes, and builds each API's replies.
- `metrics` counts what passes through.
- `dispatch` sends jobs to workers. `text` makes those jobs, and decodes their outputs.
- `protocol` defines the request bodies, their limits, and the error that refuses one.
"""
