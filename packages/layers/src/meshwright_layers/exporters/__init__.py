"""Exporters write a model's weights a tensor at a time: as they were trained, merged with an adapter, or quantized."""
