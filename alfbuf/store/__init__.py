"""What a buffer holds: its schema, its arrays, its episode index; and checking what goes in."""
