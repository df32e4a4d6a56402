"""The transport for `s3://`, `gs://` and whatever else fsspec reads. Its back ends have time-outs of their own."""

from typing import Any

import fsspec

from dtrain.errors import UserError, require

_PACKAGE_OF_SCHEME = {"s3": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "hf": "huggingface_hub"}


def reader(location: str, timeout: float) -> Any:
    """The open file."""
    file_system, path = _file_system(location)
    return file_system.open(path, "rb")


def size_and_version(location: str, timeout: float) -> tuple[int | None, str]:
    """The file's size, and its ETag."""
    file_system, path = _file_system(location)
    file_system.invalidate_cache(path)  # or an earlier listing would answer for a file that has been replaced
    info = file_system.info(path)
    return info["size"], str(info.get("ETag") or info.get("etag") or "")


def matching(pattern: str) -> list[str]:
    """The URLs that match `pattern`, sorted. It may have any scheme, `https://` and `hf://` among them."""
    file_system, path = _file_system(pattern)
    return sorted(file_system.unstrip_protocol(found) for found in file_system.glob(path))


def _file_system(location: str) -> tuple[Any, str]:
    """fsspec's file system for `location`, and the path within it."""
    scheme = location.partition("://")[0]
    if scheme in _PACKAGE_OF_SCHEME:
        require(_PACKAGE_OF_SCHEME[scheme], f"{scheme}://")
    try:
        return fsspec.core.url_to_fs(location)
    except (ImportError, ValueError) as error:
        raise UserError(f"dtrain cannot read {scheme}:// ({error}). Use http(s), s3, gs, hf or pipe:.") from None
