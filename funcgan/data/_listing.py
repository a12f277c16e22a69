"""Which image files a folder or zip holds, and their splits and classes."""

import contextlib
import os
import zipfile
from collections.abc import Callable, Iterator
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from funcgan.errors import InputError

MAX_FILES = 20_000_000
MAX_FILE_BYTES = 1 << 30

# HEIC and JPEG XL need a Pillow plug-in. They are listed so that they are reported, not passed over.
SUFFIXES = {
    *(".apng", ".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg"),
    *(".jxl", ".pbm", ".pgm", ".png", ".pnm", ".ppm", ".tga", ".tif", ".tiff", ".webp"),
}
_CLUTTER = {"__MACOSX", "@eaDir", "$RECYCLE.BIN"}


class Entry(NamedTuple):
    parts: tuple[str, ...]
    name: str  # relative to the root, as it is opened
    size: int
    stamp: tuple[int, ...]  # changes when the content does


class Listing(NamedTuple):
    root: Path  # a folder or a zip
    key: str  # tells this set from others under the same root
    entries: list[Entry]
    labels: list[str] | None
    classes: list[str]  # of all splits


def find_images(path: Path) -> dict[str | None, Listing]:
    """The images under `path` in sorted order, by split."""
    if path.is_dir():
        root, found = path, _walk(path, (), frozenset())
    elif path.suffix.lower() == ".zip":
        root, found = path, _members(path)
    else:
        root, found = path.parent, iter([_entry(path, (path.name,))])
    entries: list[Entry] = []
    for entry in found:
        entries.append(entry)
        if len(entries) > MAX_FILES:
            raise InputError(f"{path} holds more than {MAX_FILES:,} images. Give a part of it.")
    if not entries:
        raise InputError(
            f"{path} holds no images ({' '.join(sorted(SUFFIXES))}). For a table or an array, name the file."
        )
    entries.sort()

    depth = _shared_folders(entries)
    groups: dict[str | None, list[Entry]] = {
        split: [entry for entry in entries if entry.parts[depth].lower() == split]
        for split in ("train", "test")
    }
    has_validation = any(entry.parts[depth].lower() in ("val", "valid", "validation") for entry in entries)
    if groups["train"] and (groups["test"] or has_validation):
        groups = {split: group for split, group in groups.items() if group}
        depth = _shared_folders(groups["train"])
    else:
        groups = {None: entries}
    labels = {split: _class_folders(group, depth) for split, group in groups.items()}
    classes = sorted({name for names in labels.values() for name in names or ()})
    key = path.resolve()
    return {
        split: Listing(root, f"{key}:{split}", group, labels[split] if len(classes) > 1 else None, classes)
        for split, group in groups.items()
    }


@contextlib.contextmanager
def opened(root: Path) -> Iterator[Callable[[Entry], bytes]]:
    """A function that reads an entry of `root`. Members of a zip are never extracted to disk."""
    with contextlib.nullcontext() if root.is_dir() else zipfile.ZipFile(root) as archive:

        def read(entry: Entry) -> bytes:
            if entry.size > MAX_FILE_BYTES:
                raise ValueError(f"larger than the limit of {MAX_FILE_BYTES >> 30} GiB a file")
            return archive.read(entry.name) if archive else (root / entry.name).read_bytes()

        yield read


def _shared_folders(entries: list[Entry]) -> int:
    """How many leading folders sorted entries share: a zip often wraps everything in one."""
    pairs = zip(entries[0].parts[:-1], entries[-1].parts[:-1], strict=False)
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def _class_folders(entries: list[Entry], depth: int) -> list[str] | None:
    if any(len(entry.parts) < depth + 2 for entry in entries):
        return None
    return [entry.parts[depth] for entry in entries]


def _hidden(name: str) -> bool:
    return name.startswith(".") or name in _CLUTTER


def _is_image(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in SUFFIXES


def _entry(path: Path | os.DirEntry[str], parts: tuple[str, ...]) -> Entry:
    try:
        stat = path.stat()
    except OSError:  # a broken link: listed, so that it is reported with the other unreadable files
        return Entry(parts, "/".join(parts), 0, ())
    # ctime catches a replacement that kept the size and the modification time.
    return Entry(parts, "/".join(parts), stat.st_size, (stat.st_mtime_ns, stat.st_ctime_ns))


def _walk(folder: str | Path, parts: tuple[str, ...], above: frozenset[str]) -> Iterator[Entry]:
    real = os.path.realpath(folder)
    if real in above:  # a link back up the tree
        return
    with os.scandir(folder) as children:
        for child in children:
            if _hidden(child.name):
                continue
            if child.is_dir():
                yield from _walk(child.path, (*parts, child.name), above | {real})
            elif _is_image(child.name) and (child.is_file() or child.is_symlink()):
                yield _entry(child, (*parts, child.name))


def _members(path: Path) -> Iterator[Entry]:
    with zipfile.ZipFile(path) as archive:
        for info in archive.infolist():
            parts = tuple(
                part for part in info.filename.replace("\\", "/").split("/") if part not in ("", ".")
            )
            if not info.is_dir() and _is_image(info.filename) and not any(map(_hidden, parts)):
                yield Entry(parts, info.filename, info.file_size, (info.CRC,))
