"""The kernels that can run attention."""
