"""The back ends of the op."""
