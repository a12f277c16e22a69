"""A folder or zip of images: which files it holds, their splits and classes, and decoding them once."""

import contextlib
import errno
import hashlib
import math
import os
import warnings
import zipfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from PIL import Image
from tqdm import tqdm

from funcgan._files import JsonObject
from funcgan.data import _cache
from funcgan.data._items import Images, Labels
from funcgan.data._options import MAX_SIDE, Options, option
from funcgan.data._pixels import Header, decode, read_header
from funcgan.errors import FuncganWarning, InputError

MAX_FILES = 20_000_000
MAX_FILE_BYTES = 1 << 30

# HEIC and JPEG XL need a Pillow plug-in. They are listed so that they are reported, not passed over.
SUFFIXES = {
    *(".apng", ".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg"),
    *(".jxl", ".pbm", ".pgm", ".png", ".pnm", ".ppm", ".tga", ".tif", ".tiff", ".webp"),
}
_CLUTTER = {"__MACOSX", "@eaDir", "$RECYCLE.BIN"}

MIXED_SIZE = (64, 64)

_NAMED = 20
_FILE_FAULTS = (None, errno.ENOENT, errno.EACCES, errno.ELOOP, errno.EINVAL)
_Unreadable = dict[str, str]  # the reason, by file name
T = TypeVar("T")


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


def read_images(listing: Listing, options: Options) -> Images:
    options.check_for("image files")
    source = [listing.key, options.height_width, options.channels, options.value_range]
    # A newly installed decoder may read what was unreadable.
    state = [listing.entries, sorted(SUFFIXES & Image.registered_extensions().keys())]
    pixels, record = _cache.fetch(source, state, partial(_build, listing, options))
    unreadable = record["unreadable"]
    if unreadable:
        if not options.skip_unreadable:
            raise _refusal(listing, unreadable)
        warnings.warn(f"Skipped {_report(listing, unreadable)}", FuncganWarning, stacklevel=3)
    labels = None
    if listing.labels is not None:
        code_of = {name: code for code, name in enumerate(listing.classes)}
        pairs = zip(listing.entries, listing.labels, strict=True)
        codes = [code_of[name] for entry, name in pairs if entry.name not in unreadable]
        labels = Labels(np.array(codes, np.int64), tuple(listing.classes))
    return Images(pixels, (0, np.iinfo(pixels.dtype).max), labels, record["content"])


def _build(listing: Listing, options: Options, sink: _cache.Sink) -> JsonObject:
    unreadable: _Unreadable = {}
    # Files are hashed, not pixels, whose last bit may vary with the JPEG library.
    content = hashlib.sha256(repr(options.value_range).encode())
    with opened(listing.root) as read:
        headers = set()
        for entry in _progress(listing.entries, len(listing.entries), "Checking images"):
            try:
                headers.add(read_header(read(entry)))
            except Exception as error:  # Pillow's decoders raise many types on a damaged file
                unreadable[entry.name] = _reason(error, entry)
        if not headers:
            raise _refusal(listing, unreadable)
        shape = _shape(headers, options)
        dtype = np.dtype(np.uint16 if any(header.deep for header in headers) else np.uint8)
        entries = [entry for entry in listing.entries if entry.name not in unreadable]

        def decode_entry(entry: Entry) -> tuple[bytes, np.ndarray]:
            data = read(entry)
            return hashlib.sha256(data).digest(), decode(data, shape, dtype, options.value_range)

        def decoded() -> Iterator[np.ndarray]:
            for entry, future in _progress(_submit(decode_entry, entries), len(entries), "Decoding images"):
                try:
                    file_hash, pixels = future.result()
                except Exception as error:
                    unreadable[entry.name] = _reason(error, entry)
                else:
                    content.update(file_hash)
                    yield pixels[None]

        record = sink.write(decoded(), len(entries) * math.prod(shape) * dtype.itemsize)
    if len(unreadable) == len(listing.entries):
        raise _refusal(listing, unreadable)
    return record | {"content": content.hexdigest(), "unreadable": unreadable}


def _shape(headers: set[Header], options: Options) -> tuple[int, int, int]:
    sizes = {header.size for header in headers}
    height, width = options.height_width or (sizes.pop() if len(sizes) == 1 else MIXED_SIZE)
    if max(height, width) > MAX_SIDE:
        raise InputError(f"The images are {width}×{height}, past {MAX_SIDE} a side. Set {option('size')}.")
    return options.channels or (1 if all(header.grey for header in headers) else 3), height, width


def _submit(work: Callable[[Entry], T], entries: list[Entry]) -> Iterator[tuple[Entry, Future[T]]]:
    """In order, and only a few files ahead, so that memory does not grow with the set."""
    workers = min(8, os.cpu_count() or 1)
    pending: deque[tuple[Entry, Future[T]]] = deque()
    with ThreadPoolExecutor(workers) as pool:
        for entry in entries:
            pending.append((entry, pool.submit(work, entry)))
            if len(pending) > 2 * workers:
                yield pending.popleft()
        yield from pending


def _progress(items: Iterable[T], total: int, title: str) -> Iterable[T]:
    return tqdm(items, title, total, leave=False, unit="image", delay=1, disable=None)


def _reason(error: Exception, entry: Entry) -> str:
    """Why a file is unreadable. A fault of the machine is raised, so that the cache does not remember it."""
    if isinstance(error, MemoryError) or getattr(error, "errno", None) not in _FILE_FAULTS:
        raise InputError(f"Reading {entry.name} failed: {error!r}. Check the disk and the memory.") from error
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


def _report(listing: Listing, unreadable: _Unreadable) -> str:
    lines = [f"  {name}: {reason}" for name, reason in sorted(unreadable.items())[:_NAMED]]
    if len(unreadable) > _NAMED:
        lines.append(f"  and {len(unreadable) - _NAMED} more")
    head = f"{len(unreadable)} of {len(listing.entries)} images in {listing.root} that cannot be read:"
    return "\n".join([head, *lines])


def _refusal(listing: Listing, unreadable: _Unreadable) -> InputError:
    fix = "Replace them, or convert them to PNG or JPEG."
    if len(unreadable) < len(listing.entries):
        fix = f"Mend or remove them, or leave them out with {option('skip_unreadable')}."
    return InputError(f"Found {_report(listing, unreadable)}\n{fix}")
