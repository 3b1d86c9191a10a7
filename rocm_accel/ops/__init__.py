"""Private. The two ops: autograd, and everything that is added around a kernel."""
