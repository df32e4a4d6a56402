"""The ranks of a job: finding each other, talking, and failing together."""
