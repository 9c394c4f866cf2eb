"""Finds changes that leave a tensor's version alone, as those through `.data` or NumPy do."""
