"""Private. Which back end serves a call, whether it can be trusted, and how often it did."""
