"""The back ends of the experts."""
