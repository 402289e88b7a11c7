"""An LLM server that splits prefill from decode and keeps its speculative speed."""
