# Each role has two workers. When one is lost, the other takes its requests at once.
router:
  policy: kv_aware  # a conversation's next turn goes to the worker that has its prefix cached
prefill:
  replicas: 2
  scheduler: {max_batch_tokens: 2048}  # no stream waits on these workers, so steps may be long
decode:
  replicas: 2
