"""The gin configs that ship with alfbuf."""
