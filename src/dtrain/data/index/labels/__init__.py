"""The one set of rules that turns cells into labels, classes, groups, folds and splits, for every format.

A format only has to find its values and make cells of them (cells.py). A table of cells, from a manifest, a metadata
file, Parquet or a `datasets.Dataset`, is a `Sheet` (sheet.py), and goes to `label_rows` (rows.py), in three steps:

1. columns.py chooses the columns, by flags and known titles.
2. splits.py gives each row its split.
3. values.py reads the labels, with vectors.py for those of several values.

A tar shard has no titles to choose from and is read by itself, so its cells go straight to `values.shard_labels`.
"""
