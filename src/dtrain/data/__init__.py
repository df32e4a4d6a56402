"""From a source to batches on the device: order, decoding, augmentation and workers."""
