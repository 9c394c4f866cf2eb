"""The processes and devices of a run. Importing the package itself imports nothing, not even NumPy."""
