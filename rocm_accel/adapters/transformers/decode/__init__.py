"""Replaying the one-token steps of ``generate``."""
