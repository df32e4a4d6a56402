"""What a run is made of and what it leaves on disk: its plan, identity, folder and checkpoints."""
