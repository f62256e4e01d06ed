"""All that is particular to an operating system: memory, the lock, waiting, files."""
