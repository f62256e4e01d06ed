"""What is read at an anchor. Stored data never changes."""
