"""Getting the bytes that a table points to: the reader, fetching, and the two caches."""
