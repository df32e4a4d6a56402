"""Which samples make up each batch, and which of those belong to each rank."""
