"""Our own saved files and folders: loading them, and reporting on what they hold."""
