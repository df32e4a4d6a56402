"""Where a run's numbers and pictures go. TensorBoard, the console and `metrics.jsonl` are three of a kind."""

from dtrain.trackers.base import Scalars, Tracker, Trackers

__all__ = ["Scalars", "Tracker", "Trackers"]
