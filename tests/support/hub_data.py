"""Datasets as the Hugging Face hub keeps them, written by the `datasets` library."""

import pyarrow.parquet as pq


def write_split(folder, split, files, labels, names, sizes, layout="new", **columns):
    """Write folder/SPLIT-00000-of-0000N.parquet and so on, with `sizes` rows each.

    Args:
        files: Each sample's file name and bytes.
        labels: Each sample's class number.
        names: The classes' names.
        layout: "new" is what `datasets` writes today. "old" is what it once wrote: small row groups, everything
            compressed and in dictionaries, and a hash at the end of each file's name.
        columns: Further columns.
    """
    import datasets

    datasets.disable_progress_bars()
    images = [{"path": name, "bytes": data} for name, data in files]
    dataset = datasets.Dataset.from_dict({"image": images, "label": labels, **columns})
    dataset = dataset.cast_column("image", datasets.Image()).cast_column("label", datasets.ClassLabel(names=names))
    folder.mkdir(parents=True, exist_ok=True)
    start = 0
    for number, size in enumerate(sizes):
        ending = "-0a1b2c3d4e5f6a7b" if layout == "old" else ""
        path = folder / f"{split}-{number:05}-of-{len(sizes):05}{ending}.parquet"
        dataset.select(range(start, start + size)).to_parquet(path)
        if layout == "old":
            pq.write_table(pq.read_table(path), path, row_group_size=7, compression="snappy")
        start += size
    assert start == len(files)


def write_from_folder(images, folder, split, sizes, layout="new"):
    """`write_split`, with the samples of an image folder in that folder's order."""
    names = sorted(path.name for path in images.iterdir() if path.is_dir())
    paths = [path for name in names for path in sorted((images / name).iterdir())]
    files = [(str(path.relative_to(images)), path.read_bytes()) for path in paths]
    write_split(folder, split, files, [names.index(path.parent.name) for path in paths], names, sizes, layout)
