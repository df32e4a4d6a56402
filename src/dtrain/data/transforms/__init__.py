"""From an image's bytes to the pixels that the model gets: decoding, cropping and augmenting."""
