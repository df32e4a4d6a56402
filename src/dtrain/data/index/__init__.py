"""Indexers: each format turns what the user typed into a table of samples. Start with table.py and formats.py."""
