"""Zip and tar files of image folders, read in place. A member's name never becomes a path on the disk.

An archive is shown to the code in folder/ as a tree of folders, so it gives the data set that it would give unpacked.

- opening.py finds the archive that `--data` names, and the folder in it where the data starts.
- listing.py lists its members, through zip_format.py or tar_format.py, and keeps the list in the node's cache.
- path.py is the tree: `ArchivePath` stands in for `pathlib.Path`.
- file.py reads a member's bytes, and source.py is the `Source`.

This file imports nothing, because folder/ and this package each use the other's modules.
"""
