"""Writing a buffer's episodes in the formats of other projects: LeRobot's and Minari's.

Both exporters read the buffer through `episodes.py`.
"""
