"""Classes through which other libraries use a buffer. Each module needs its library."""
