"""Scores of a whole split, the same for any number of ranks and any evaluation batch."""
