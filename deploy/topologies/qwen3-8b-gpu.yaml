# Qwen3-8B with its published drafter, on two 80 GB cards. Never launched: the sizes are computed.
model: Qwen/Qwen3-8B
dtype: bfloat16
device: cuda  # `auto` would choose the CPU if the GPU nodes had not joined yet
speculative:
  model: z-lab/Qwen3-8B-DFlash-b16
kv_cache:
  # A token takes (36 target + 5 draft layers) x 2 x 8 heads x 128 x 2 bytes = 164 KiB, so this
  # pool is 51.6 GB. With 18.5 GB of weights, that leaves about 10 GB for activations and logits.
  max_tokens: 307200
prefill:
  replicas: 1
  scheduler: {max_batch_tokens: 8192}  # no stream waits on this worker, so its steps may be long
decode:
  replicas: 1
  scheduler: {max_running: 64, max_batch_tokens: 1024}  # a block of 16 for every request
