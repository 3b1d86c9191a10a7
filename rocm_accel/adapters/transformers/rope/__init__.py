"""RoPE in transformers."""
