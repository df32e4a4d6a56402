"""The training loop, the step, validation and the DDP wrapping."""
