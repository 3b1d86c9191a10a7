"""The back ends of the causal convolution."""
