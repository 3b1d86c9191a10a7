"""The back ends of the loss."""
