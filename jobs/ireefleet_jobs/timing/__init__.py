"""Statistics of times, and comparing them."""
