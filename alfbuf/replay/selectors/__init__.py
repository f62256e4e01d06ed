"""How anchors are drawn. Selectors see anchors, never data."""
