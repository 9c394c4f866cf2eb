"""Graph capture: records a device's work as a graph, and replays it."""
