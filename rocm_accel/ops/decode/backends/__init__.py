"""The back ends of decoding."""
