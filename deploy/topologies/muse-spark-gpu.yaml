# This serves Muse Spark with NVFP4 experts and a DFlash 2 drafter, on four cards for each role.
# Name the two checkpoints with --model and --draft.
# It has run only on a CPU, with a tiny random model.
device: cuda  # wait for GPUs, even if a node without one could take the workers
speculative:
  num_speculative_tokens: 7
  adaptive: false  # every step verifies all seven drafts
  verification: rejection
transfer:
  draft_kv: full  # refuse to start with a layout whose draft KV cannot travel
prefill:
  replicas: 1
  tensor_parallel: 4  # each rank has a quarter of the heads, and a quarter of the experts
  scheduler: {max_batch_tokens: 8192}  # no stream waits on this worker, so its steps may be long
decode:
  replicas: 1
  tensor_parallel: 4
  scheduler: {max_running: 64, max_batch_tokens: 512}  # 8 tokens for each of 64 requests
