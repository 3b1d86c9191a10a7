"""AMD's AITER."""
