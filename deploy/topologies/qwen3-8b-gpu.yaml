# This serves Qwen3-8B with its published drafter, on two 80 GB cards. It was never launched.
model: Qwen/Qwen3-8B
dtype: bfloat16
device: cuda  # wait for GPUs, even if a node without one could take the workers
speculative:
  model: z-lab/Qwen3-8B-DFlash-b16
kernels:
  require: true  # refuse to start without CUDA graphs and the other fast paths
prefill:
  replicas: 1
  scheduler: {max_batch_tokens: 8192}  # no stream waits on this worker, so its steps may be long
decode:
  replicas: 1
  scheduler: {max_running: 64, max_batch_tokens: 1024}  # 16 tokens for each of 64 requests
