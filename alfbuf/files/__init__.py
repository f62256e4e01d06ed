"""Loading alfbuf's own saved files and folders, and reporting on what they hold."""
