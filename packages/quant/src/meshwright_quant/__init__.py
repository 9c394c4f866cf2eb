"""Number formats for Meshwright. Use them through `meshwright.quantize` and the plan."""

__version__ = "0.1.0"
