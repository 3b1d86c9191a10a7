"""``low_memory``: training in less GPU memory, with the same results."""
