"""The reader of text tables."""
