"""Counts the devices that PyTorch sees."""

import torch


def device_count(kind: str) -> int:
    return int(getattr(torch, kind).device_count())
