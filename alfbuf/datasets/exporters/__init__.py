"""Writing a buffer's episodes in other projects' formats."""
