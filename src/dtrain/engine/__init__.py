"""Training with DDP. Read `loop.py` first, then `trainer.py`, `ddp.py` and `validation.py`."""
