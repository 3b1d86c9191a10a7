"""What several ops have in common."""
