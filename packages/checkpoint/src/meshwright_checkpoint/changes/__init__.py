"""Finds changes to weights that no version shows, such as those through `.data`."""
