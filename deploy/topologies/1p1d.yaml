# Each role has one worker, so that a long prompt does not hold up the running streams.
prefill:
  replicas: 1
  scheduler: {max_batch_tokens: 2048}  # no stream waits on this worker, so its steps may be long
decode:
  replicas: 1
