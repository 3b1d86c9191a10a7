"""RoPE in Transformer Engine."""
