"""What all executors share: a worker's process, its agent on the same host, and the supervisor of a group."""
