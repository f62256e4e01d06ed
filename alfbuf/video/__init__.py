"""Frames of video as a buffer stores them, and FFmpeg's codecs for them, through PyAV."""
