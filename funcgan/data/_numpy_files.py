""".npy and .npz files. Nothing is ever unpickled."""

import contextlib
import re
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from funcgan.data._labels import Labels, encode
from funcgan.errors import InputError

MAX_BYTES = 16 << 30

_DATA = ("x", "images", "imgs", "data", "features", "samples", "arr_0")
_LABELS = ("y", "labels", "label", "targets", "target", "arr_1")
_CLASSES = ("classes", "class_names", "label_names", "target_names")


def read_npy(path: Path) -> np.ndarray:
    with _reading(path):
        return np.lib.format.open_memmap(path, mode="r")


def npz_splits(path: Path) -> tuple[str, ...]:
    with _reading(path), zipfile.ZipFile(path) as archive:
        return tuple(split for split in ("train", "test") if _member(archive, _DATA, split))


def read_npz(path: Path, split: str | None) -> tuple[np.ndarray, Labels | None]:
    with _reading(path), zipfile.ZipFile(path) as archive:
        members = archive.namelist()
        data = _member(archive, _DATA, split) or (members[0] if len(members) == 1 else None)
        if data is None:
            names = ", ".join(member.removesuffix(".npy") for member in members) or "no array"
            raise InputError(f"{path} holds {names}. Save the data as x (or x_train) and any labels as y.")
        array = _read(archive, data, path)
        own = _member(archive, _LABELS, split)
        if own is None:
            return array, None
        others = {_member(archive, _LABELS, other) for other in ("train", "test") if split} - {own}
        classes = _member(archive, _CLASSES, None)
        return array, encode(
            _read(archive, own, path),
            *(_read(archive, other, path) for other in others if other),
            names=_read(archive, classes, path).ravel().tolist() if classes else None,
        )


def _member(archive: zipfile.ZipFile, stems: tuple[str, ...], split: str | None) -> str | None:
    for stem in stems:
        pattern = f"({stem}_?{split}|{split}_?{stem})" if split else stem
        for member in archive.namelist():
            if re.fullmatch(rf"{pattern}\.npy", member, re.IGNORECASE):
                return member
    return None


def _read(archive: zipfile.ZipFile, member: str, path: Path) -> np.ndarray:
    if archive.getinfo(member).file_size > MAX_BYTES:
        raise InputError(
            f"{member} in {path} is past the limit of {MAX_BYTES >> 30} GiB for .npz files. "
            "Save it as .npy, which is mapped and has no limit."
        )
    with archive.open(member) as file:
        return np.lib.format.read_array(file, allow_pickle=False)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        if "object" in str(error).lower():
            raise InputError(
                f"{path} holds pickled Python objects, which can run code and are never loaded. "
                "Save plain numeric or string arrays."
            ) from error
        raise InputError(f"{path} is not a readable NumPy file ({error}). Save or copy it again.") from error
