"""The idx format of MNIST and its relatives, gzipped or not."""

import gzip
import math
import re
import struct
import zlib
from pathlib import Path
from typing import BinaryIO, cast

import numpy as np

from funcgan.data._labels import Labels, encode
from funcgan.errors import InputError

MAX_BYTES = 16 << 30

_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_IMAGES = re.compile(r"[^.].*images[-._]idx[34][-._]\w+(\.gz)?", re.IGNORECASE)
DAMAGED = (EOFError, gzip.BadGzipFile, zlib.error)


def open_plain(path: Path) -> BinaryIO:
    """The file's bytes, unzipped if they are gzipped, whatever its name."""
    with open(path, "rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    return cast(BinaryIO, gzip.open(path)) if zipped else open(path, "rb")


def is_idx(path: Path) -> bool:
    with open_plain(path) as file:
        magic = file.read(4)
    return len(magic) == 4 and magic[:2] == b"\0\0" and magic[2] in _DTYPES


def find(folder: Path) -> dict[str, Path]:
    """The folder's image files by split."""
    found: dict[str, Path] = {}
    for path in sorted(folder.iterdir()):
        if _IMAGES.fullmatch(path.name) and path.is_file():
            split = "test" if re.search("t10k|test", path.name, re.IGNORECASE) else "train"
            first = found.setdefault(split, path)
            if path.name not in (first.name, f"{first.name}.gz"):
                raise InputError(f"{folder} holds both {first.name} and {path.name}. Name one of the files.")
    return found


def read_labels(images: Path, others: list[Path]) -> Labels | None:
    """The labels that lie beside an image file, numbered together with those of `others`."""
    own = _labels_beside(images)
    if own is None:
        return None
    return encode(read(own), *(read(path) for path in map(_labels_beside, others) if path))


def _labels_beside(images: Path) -> Path | None:
    name = re.sub(r"images([-._])idx[34]", r"labels\1idx1", images.name.removesuffix(".gz"))
    if name == images.name.removesuffix(".gz"):
        return None
    return next((path for path in map(images.with_name, (name, f"{name}.gz")) if path.is_file()), None)


def read(path: Path) -> np.ndarray:
    cut_short = InputError(f"{path} is damaged or cut short. Copy or download it again.")
    try:
        with open_plain(path) as file:
            _, code, axes = struct.unpack(">HBB", file.read(4))
            shape = struct.unpack(f">{axes}I", file.read(4 * axes))
            dtype = np.dtype(_DTYPES[code])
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
