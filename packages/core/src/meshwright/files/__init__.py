"""Reading text, writing a file in one step, and the cache."""
