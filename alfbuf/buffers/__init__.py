"""The ring's storage, and the buffers that need nothing more. They are public in `alfbuf`."""
