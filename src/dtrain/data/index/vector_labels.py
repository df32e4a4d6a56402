from dtrain.data.index.labels.vectors import *  # noqa: F403
from dtrain.data.index.labels.vectors import Cell as Written  # noqa: F401
