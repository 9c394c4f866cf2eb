"""The matmul of a few rows with a dense f32 weight, as in a step of decoding."""

#: With more, a library's copy of the weight into its own order pays.
MAX_ROWS = 96
