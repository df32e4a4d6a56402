"""Building a run, and the loop that trains it."""
