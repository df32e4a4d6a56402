"""Writing the result of `dtrain predict --embeddings`."""

from collections.abc import Sequence
from typing import BinaryIO

import numpy as np

from dtrain.errors import UserError
from dtrain.runtime.tables import to_csv, to_json


def check_out(out: str | None, embeddings: bool) -> None:
    """Refuse a file name that promises another format than the file would have."""
    name = (out or "").lower()
    if embeddings and name.endswith((".npy", ".pt", ".pth", ".safetensors", ".parquet")):
        raise UserError(f"--out {out}: embeddings are written with their keys. End the name in .npz, .csv or .jsonl.")
    if not embeddings and name.endswith(".npz"):
        raise UserError(f"--out {out}: only --embeddings are written as .npz. Add that flag, or end the name in .csv.")


def write(file: BinaryIO, keyed: Sequence[tuple[str, np.ndarray]], format: str) -> None:
    """Write each image's key and its float32 vector, as "npz", "jsonl" or "csv"."""
    if format == "npz":
        keys, vectors = zip(*keyed, strict=True)
        np.savez(file, keys=np.array(keys), embeddings=np.stack(vectors))
        return
    if format == "csv":
        _, first = keyed[0]
        file.write(to_csv([["key", *(f"embedding_{index}" for index in range(len(first)))]]))
    for key, vector in keyed:
        numbers = [float(text) for text in vector.astype(str)]  # the fewest digits that give the same float32
        if format == "csv":
            file.write(to_csv([[key, *numbers]]))
        else:
            file.write(to_json({"key": key, "embedding": numbers}).encode() + b"\n")
