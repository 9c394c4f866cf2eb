"""Keeps compiled programs from one command to the next."""
