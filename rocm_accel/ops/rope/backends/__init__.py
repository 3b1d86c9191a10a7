"""The kernels that can run RoPE."""
