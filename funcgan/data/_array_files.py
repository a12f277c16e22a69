"""Arrays in files: .npy, .npz, and the idx format of MNIST. Nothing is ever unpickled."""

import contextlib
import gzip
import math
import re
import struct
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, cast

import numpy as np

from funcgan.data._items import Labels, class_of_each, encode_labels
from funcgan.errors import FuncganWarning, InputError

MAX_BYTES = 16 << 30

_DATA = ("x", "images", "imgs", "data", "features", "samples", "arr_0")
_LABELS = ("y", "labels", "label", "targets", "target", "arr_1")
_CLASSES = ("classes", "class_names", "label_names", "target_names")

_IDX_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_IDX_IMAGES = re.compile(r"[^.].*images[-._]idx[34][-._]\w+(\.gz)?", re.IGNORECASE)
DAMAGED = (EOFError, gzip.BadGzipFile, zlib.error)


def read_npy(path: Path) -> np.ndarray:
    with _reading(path):
        return np.lib.format.open_memmap(path, mode="r")


def npz_splits(path: Path) -> tuple[str, ...]:
    with _reading(path), zipfile.ZipFile(path) as archive:
        return tuple(split for split in ("train", "test") if _member(archive, _DATA, split))


def read_npz(path: Path, split: str | None) -> np.ndarray:
    with _reading(path), zipfile.ZipFile(path) as archive:
        members = archive.namelist()
        data = _member(archive, _DATA, split) or (members[0] if len(members) == 1 else None)
        if data is None:
            names = ", ".join(member.removesuffix(".npy") for member in members) or "no array"
            raise InputError(f"{path} holds {names}. Save the data as x (or x_train) and any labels as y.")
        return _read_member(archive, data, path)


def read_npz_labels(path: Path, split: str | None, shape: tuple[int, ...]) -> Labels | None:
    """The labels for data of `shape`. An array in their place that holds something else draws a warning."""
    with _reading(path), zipfile.ZipFile(path) as archive:
        own = _member(archive, _LABELS, split)
        if own is None:
            return None
        labels = _read_beside(archive, own, path)
        # Too few labels under that name are a mistake. An unnamed array never claimed to be labels.
        if (
            labels is None
            or class_of_each(labels) is None
            or (labels.shape[:1] != shape[:1] and (own == "arr_1.npy" or labels.ndim > 1))
        ):
            found = "holds pickled objects" if labels is None else f"has shape {labels.shape}"
            warnings.warn(
                f"{path} is read without labels: {own.removesuffix('.npy')} {found}, which is not one class "
                f"for each item of the data's {shape}. Labels go in y, and a test split in x_test beside "
                "x_train.",
                FuncganWarning,
                stacklevel=5,
            )
            return None
        members = {_member(archive, _LABELS, other) for other in ("train", "test") if split} - {own}
        others = [_read_beside(archive, member, path) for member in members]
        names = _read_beside(archive, _member(archive, _CLASSES, None), path)
        return encode_labels(
            labels,
            *(other for other in others if other is not None and class_of_each(other) is not None),
            names=None if names is None else names.ravel().tolist(),
        )


def _read_beside(archive: zipfile.ZipFile, member: str | None, path: Path) -> np.ndarray | None:
    """An array that the data can do without. None if it is absent or pickled."""
    try:
        return None if member is None else _read_member(archive, member, path)
    except ValueError as error:
        if "allow_pickle" not in str(error):
            raise
        return None


def _member(archive: zipfile.ZipFile, stems: tuple[str, ...], split: str | None) -> str | None:
    for stem in stems:
        pattern = f"({stem}_?{split}|{split}_?{stem})" if split else stem
        for member in archive.namelist():
            if re.fullmatch(rf"{pattern}\.npy", member, re.IGNORECASE):
                return member
    return None


def _read_member(archive: zipfile.ZipFile, member: str, path: Path) -> np.ndarray:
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


def open_plain(path: Path) -> BinaryIO:
    """The file's bytes, unzipped if they are gzipped, whatever its name."""
    with open(path, "rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    return cast(BinaryIO, gzip.open(path)) if zipped else open(path, "rb")


def is_idx(path: Path) -> bool:
    with open_plain(path) as file:
        magic = file.read(4)
    return len(magic) == 4 and magic[:2] == b"\0\0" and magic[2] in _IDX_DTYPES


def idx_files(folder: Path) -> dict[str, Path]:
    """The folder's image files by split."""
    found: dict[str, Path] = {}
    for path in sorted(folder.iterdir()):
        if _IDX_IMAGES.fullmatch(path.name) and path.is_file():
            split = "test" if re.search("t10k|test", path.name, re.IGNORECASE) else "train"
            first = found.setdefault(split, path)
            if path.name not in (first.name, f"{first.name}.gz"):
                raise InputError(f"{folder} holds both {first.name} and {path.name}. Name one of the files.")
    return found


def read_idx_labels(images: Path, others: list[Path]) -> Labels | None:
    """The labels that lie beside an image file, numbered together with those of `others`."""
    own = _labels_beside(images)
    if own is None:
        return None
    return encode_labels(read_idx(own), *(read_idx(path) for path in map(_labels_beside, others) if path))


def _labels_beside(images: Path) -> Path | None:
    name = re.sub(r"images([-._])idx[34]", r"labels\1idx1", images.name.removesuffix(".gz"))
    if name == images.name.removesuffix(".gz"):
        return None
    return next((path for path in map(images.with_name, (name, f"{name}.gz")) if path.is_file()), None)


def read_idx(path: Path) -> np.ndarray:
    cut_short = InputError(f"{path} is damaged or cut short. Copy or download it again.")
    try:
        with open_plain(path) as file:
            _, code, axes = struct.unpack(">HBB", file.read(4))
            shape = struct.unpack(f">{axes}I", file.read(4 * axes))
            dtype = np.dtype(_IDX_DTYPES[code])
            size = math.prod(shape) * dtype.itemsize
            if size > MAX_BYTES:
                raise InputError(
                    f"{path} declares shape {shape}, past the limit of {MAX_BYTES >> 30} GiB for idx files. "
                    "If that is right, save it as .npy, which is mapped and has no limit."
                )
            data = bytearray()
            while len(data) <= size and (
                block := file.read(1 << 22)
            ):  # to the end, where gzip checks its CRC
                data += block
    except (*DAMAGED, struct.error, KeyError) as error:
        raise cut_short from error
    if len(data) != size:
        raise cut_short
    return np.frombuffer(data, dtype).reshape(shape).astype(dtype.newbyteorder("="), copy=False)
