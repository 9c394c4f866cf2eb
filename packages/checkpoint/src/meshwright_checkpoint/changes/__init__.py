"""Detects changes to weights that leave their version counters alone, such as those through `.data`."""
