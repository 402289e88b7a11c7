# One worker prefills and decodes. It holds one copy of the weights and hands nothing off, but a
# long prompt shares its steps with the streams that are running.
prefill: {replicas: 0}
decode: {replicas: 1}
