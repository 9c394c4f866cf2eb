"""Files: reading text, atomic writes, the cache folder, and the safetensors header."""
