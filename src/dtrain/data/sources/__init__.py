"""`Source`, which is all that the rest of dtrain knows of data, and the sources that need no table."""
