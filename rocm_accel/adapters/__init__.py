"""Private. One adapter for each host: its versions, its seams, and its calls in neutral terms."""
