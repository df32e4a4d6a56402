"""What the tasks and the sources, which know nothing of each other, both need to know of labels."""

from typing import Literal

# What a task takes as a sample's label, and so what a source must read:
#   class      one class, as its number
#   numbers    a number, or a vector of numbers
#   tags       a vector with a value for each class: 1 if it is present, 0 if it is absent, or UNKNOWN
LabelForm = Literal["class", "numbers", "tags"]
UNKNOWN = -1
NO_COLUMN = "ignore"  # `--split-field ignore` says that no column holds the split
AS_PACKED = "as-packed"  # as `--group-field`, it takes no column by its title, but leaves a pack its groups
