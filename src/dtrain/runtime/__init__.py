"""The process's surroundings: seeding, signals, files, logging and users' code."""
