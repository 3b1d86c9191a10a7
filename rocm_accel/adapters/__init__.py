"""Private. One adapter for each host: which versions fit, what to patch, and how its calls translate."""
