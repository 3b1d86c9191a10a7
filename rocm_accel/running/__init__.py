"""The one path from a route to its kernel: binding, gradients and custom ops. It names no op."""
