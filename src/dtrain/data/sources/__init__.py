"""Sources: random access to labelled images, whatever form they are stored in.

Start with base.py, which defines `Source`, and formats.py, whose table says how each kind of `--data` is recognised
and opened. Each format has a module or a package of its own.
"""

from dtrain.data.sources.formats import absolute, open_source

__all__ = ["absolute", "open_source"]
