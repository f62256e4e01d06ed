"""Importing and exporting datasets in the formats of other projects."""
