"""From sample indices to batches on the device: caches, workers and prefetching."""
