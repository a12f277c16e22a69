"""A folder or zip of images: which files it holds, their splits and classes, and decoding them once."""

import contextlib
import errno
import hashlib
import math
import os
import re
import threading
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
from funcgan.data._items import Images, Labels, Original
from funcgan.data._options import MAX_SIDE, Options, option, warn_of_depth
from funcgan.data._pixels import (
    FULL_DEPTH,
    Header,
    decode,
    load_plug_ins,
    read_headers,
    read_peak,
    white_level,
)
from funcgan.errors import FuncganWarning, InputError

MAX_FILES = 20_000_000
MAX_FILE_BYTES = 1 << 30

# HEIC and JPEG XL need a Pillow plug-in. They are listed so that they are reported, not passed over.
SUFFIXES = {
    *(".apng", ".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg"),
    *(".jxl", ".pbm", ".pgm", ".png", ".pnm", ".ppm", ".tga", ".tif", ".tiff", ".webp"),
}
_PLUG_INS = {".heic": "pillow-heif", ".heif": "pillow-heif", ".jxl": "pillow-jxl-plugin"}
_CLUTTER = {"__MACOSX", "@eaDir", "$RECYCLE.BIN"}

MIXED_SIZE = (64, 64)
SPLIT_FOLDERS = {"train": "train", "test": "test", **dict.fromkeys(("val", "valid", "validation"), "val")}

_NAMED = 20
_STRAY_SHARE = 0.05
_DARK = 64  # of 255: what 14 bits reach in a 16-bit file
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
    remarks: list[str]  # warnings, for when this split is read
    scaled_like: list[Entry]  # the training split, if this is another
    half: int | None = None  # of files with two pictures side by side; 0 is the left one
    measured: bool = False  # whether the record keeps each file's size


def list_images(path: Path) -> tuple[Path, list[Entry]]:
    """The folder or zip that holds the images at `path`, and those in sorted order."""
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
    return root, sorted(entries)


def find_images(path: Path, earlier: bool) -> dict[str | None, Listing]:
    """The images under `path`, by split."""
    root, entries = list_images(path)
    remarks: list[str] = []
    groups = _splits(entries if earlier else _without_strays(entries, path, remarks))
    own_remarks = {split: list(remarks) for split in groups}
    if not earlier and None not in groups:
        groups = {split: _without_strays(group, path, own_remarks[split]) for split, group in groups.items()}
    first = next(iter(groups.values()))
    labels = {split: _class_folders(group, shared_folders(first)) for split, group in groups.items()}
    # Stored runs numbered their classes without the validation split, so any that only it has come last.
    classes = sorted({name for split, names in labels.items() if split != "val" for name in names or ()})
    extra = sorted(set(labels.get("val") or ()) - set(classes))
    if any(re.fullmatch("train[_-]?a", name.lower()) for name in classes):
        own_remarks[next(iter(groups))].append(
            f"The folders of {path} are read as classes. To translate from A to B, use funcgan.data.Domains, "
            "or funcgan train pix2pix or cyclegan."
        )
    return {
        split: Listing(
            root,
            f"{path.resolve()}:{split}",
            group,
            labels[split] if len(classes) > 1 else None,
            classes + extra if split == "val" else classes,
            own_remarks[split],
            [] if group is first else first,
        )
        for split, group in groups.items()
    }


@contextlib.contextmanager
def opened(root: Path) -> Iterator[Callable[[Entry], bytes]]:
    """A function that reads an entry of `root`, from any thread. A zip is never extracted to disk."""
    turn = threading.Lock()  # A ZipFile has one file position, which some Pythons let threads fight over.
    with contextlib.nullcontext() if root.is_dir() else zipfile.ZipFile(root) as archive:

        def read(entry: Entry) -> bytes:
            if entry.size > MAX_FILE_BYTES:
                raise ValueError(f"larger than the limit of {MAX_FILE_BYTES >> 30} GiB a file")
            if archive is None:
                return (root / entry.name).read_bytes()
            with turn:
                return archive.read(entry.name)

        yield read


def _splits(entries: list[Entry]) -> dict[str | None, list[Entry]]:
    depth = shared_folders(entries)
    groups: dict[str | None, list[Entry]] = {
        split: [entry for entry in entries if SPLIT_FOLDERS.get(entry.parts[depth].lower()) == split]
        for split in ("train", "val", "test")
    }
    if groups["train"] and (groups["test"] or groups["val"]):
        return {split: group for split, group in groups.items() if group}
    return {None: entries}


def _without_strays(entries: list[Entry], path: Path, remarks: list[str]) -> list[Entry]:
    """Leaves out a few images that lie beside the folders of classes or splits, such as a cover picture."""
    strays: list[Entry] = []
    rest, folders = entries, set[str]()
    while rest and len(folders) < 2:
        depth = shared_folders(rest)
        strays += [entry for entry in rest if len(entry.parts) == depth + 1]
        rest = [entry for entry in rest if len(entry.parts) > depth + 1]
        folders = {entry.parts[depth] for entry in rest}
    if not strays or not rest:
        return entries
    named = ", ".join(entry.name for entry in strays[:3])
    named += f" and {len(strays) - 3} more" if len(strays) > 3 else ""
    if len(strays) <= max(1, _STRAY_SHARE * len(entries)) and len(rest) > len(folders):
        remarks.append(f"Left out {named} in {path}: all the other images are in sub-folders.")
        return rest
    if None in _splits(entries):
        remarks.append(
            f"The images in {path} get no labels, since some are in no sub-folder: {named}. "
            "For labels, move those into their classes' folders."
        )
    return entries


def shared_folders(entries: list[Entry]) -> int:
    """How many leading folders sorted entries share: a zip often wraps everything in one."""
    pairs = zip(entries[0].parts[:-1], entries[-1].parts[:-1], strict=False)
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def _class_folders(entries: list[Entry], depth: int) -> list[str] | None:
    if any(len(entry.parts) < depth + 2 for entry in entries):
        return None
    return [entry.parts[depth] for entry in entries]


def _hidden(name: str) -> bool:
    return name.startswith(".") or name in _CLUTTER


def _suffix(name: str) -> str:
    return os.path.splitext(name)[1].lower()


def _is_image(name: str) -> bool:
    return _suffix(name) in SUFFIXES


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
    return read_with_record(listing, options)[0]


def read_with_record(listing: Listing, options: Options) -> tuple[Images, JsonObject]:
    """The record has, by file name, the `unreadable` ones, the `pages` of some, and any `sizes`."""
    options.check_for("image files")
    source = [listing.key, options.height_width, options.channels, options.value_range]
    # A newly installed decoder may read what was unreadable.
    unused = _unused_suffixes(options)
    state: list[object] = [listing.entries, sorted(SUFFIXES & Image.registered_extensions().keys() - unused)]
    state += [] if options.earlier else [listing.scaled_like]
    pixels, record = _cache.fetch(source, state, partial(_build, listing, options), earlier=options.earlier)
    unreadable, remarks = record["unreadable"], list(listing.remarks)
    if unreadable:
        if not options.skip_unreadable:
            raise _refusal(listing, unreadable)
        remarks.append(f"Skipped {_report(listing, unreadable)}")
    if record.get("dark"):
        remarks.append(
            f"The 16-bit colour images in {listing.root} are nearly black, and Pillow reads only their upper "
            "8 bits. Scale them to the full range, or save them as one .npy file."
        )
    for remark in remarks:
        warnings.warn(remark, FuncganWarning, stacklevel=4)
    if record.get("white", FULL_DEPTH) < FULL_DEPTH:
        warn_of_depth(listing.root, record["white"])
    labels = None
    if listing.labels is not None:
        code_of = {name: code for code, name in enumerate(listing.classes)}
        pages = record.get("pages", {}) | dict.fromkeys(unreadable, 0)
        codes = np.array([code_of[name] for name in listing.labels], np.int64)
        counts = [pages.get(entry.name, 1) for entry in listing.entries]
        labels = Labels(codes.repeat(counts), tuple(listing.classes))
    size, white = record.get("size", pixels.shape[2:]), record.get("white", FULL_DEPTH)
    original = Original(size, pixels.itemsize > 1, white, options.value_range, listing.half)
    return Images(pixels, (0, np.iinfo(pixels.dtype).max), labels, record["content"], original), record


def _unused_suffixes(options: Options) -> frozenset[str]:
    plugged_in = load_plug_ins()
    return plugged_in if options.earlier else frozenset()


def _build(listing: Listing, options: Options, sink: _cache.Sink) -> JsonObject:
    unreadable: _Unreadable = {}
    pages: dict[str, int] = {}  # of the files that have several
    sizes: dict[str, tuple[int, int]] = {}
    with opened(listing.root) as read:
        headers, deep = set(), []
        for entry in _progress(listing.entries, len(listing.entries), "Checking images"):
            try:
                if _suffix(entry.name) in _unused_suffixes(options):
                    raise ValueError("needs a plug-in")
                found = read_headers(read(entry), options.earlier, listing.half)
            except Exception as error:  # Pillow's decoders raise many types on a damaged file
                unreadable[entry.name] = _reason(error, entry)
                continue
            headers.update(found)
            sizes |= {entry.name: found[0].size} if listing.measured else {}
            deep += [entry] if any(header.deep for header in found) else []
            pages |= {entry.name: len(found)} if len(found) > 1 else {}
        if not headers:
            raise _refusal(listing, unreadable)
        shape, dtype = _shape(headers, options), np.dtype(np.uint16 if deep else np.uint8)
        entries = [entry for entry in listing.entries if entry.name not in unreadable]
        guess = deep and options.value_range is None and not options.earlier
        white = _white(deep + listing.scaled_like, read) if guess else FULL_DEPTH
        dark = not deep and any(header.narrowed for header in headers)
        # Files are hashed, not pixels, whose last bit may vary with the JPEG library.
        content = hashlib.sha256(repr(options.value_range if white == FULL_DEPTH else white).encode())
        content.update(b"" if listing.half is None else bytes([listing.half]))

        def decode_entry(entry: Entry) -> tuple[bytes, np.ndarray]:
            data = read(entry)
            pixels = decode(data, shape, dtype, options.value_range, white, options.earlier, listing.half)
            return hashlib.sha256(data).digest(), pixels

        def decoded() -> Iterator[np.ndarray]:
            nonlocal dark
            for entry, future in _progress(_submit(decode_entry, entries), len(entries), "Decoding images"):
                try:
                    file_hash, pixels = future.result()
                except Exception as error:
                    unreadable[entry.name] = _reason(error, entry)
                else:
                    content.update(file_hash * len(pixels))
                    dark = dark and bool(pixels[:, :3].max() < _DARK)
                    yield pixels

        count = sum(pages.get(entry.name, 1) for entry in entries)
        record = sink.write(decoded(), count * math.prod(shape) * dtype.itemsize)
    if len(unreadable) == len(listing.entries):
        raise _refusal(listing, unreadable)
    facts = {"unreadable": unreadable, "pages": pages, "white": white, "dark": dark, "sizes": sizes}
    size, *others = {header.size for header in headers}
    return record | facts | {"size": None if others else size, "content": content.hexdigest()}


def _white(entries: list[Entry], read: Callable[[Entry], bytes]) -> int:
    """One white for the whole set, so that its images keep their relative brightness."""
    peak = 0
    for entry in _progress(entries, len(entries), "Finding the range"):
        try:
            peak = max(peak, read_peak(read(entry)))
        except Exception as error:  # A damaged file is reported when it is decoded.
            _reason(error, entry)
        if peak and white_level(peak) == FULL_DEPTH:
            break
    return white_level(peak)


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


def listed(lines: list[str]) -> str:
    """The first few, each on a new line."""
    rest = [f"and {len(lines) - _NAMED} more"] if len(lines) > _NAMED else []
    return "".join(f"\n  {line}" for line in lines[:_NAMED] + rest)


def _report(listing: Listing, unreadable: _Unreadable) -> str:
    head = f"{len(unreadable)} of {len(listing.entries)} images in {listing.root} that cannot be read:"
    return head + listed([f"{name}: {reason}" for name, reason in sorted(unreadable.items())])


def _refusal(listing: Listing, unreadable: _Unreadable) -> InputError:
    fix = "Replace them, or convert them to PNG or JPEG."
    if len(unreadable) < len(listing.entries):
        fix = f"Mend or remove them, or leave them out with {option('skip_unreadable')}."
    missing = set(map(_suffix, unreadable)) - Image.registered_extensions().keys()
    if packages := sorted({_PLUG_INS[suffix] for suffix in missing & _PLUG_INS.keys()}):
        fix += f" Some lack a decoder. For it, run: pip install {' '.join(packages)}"
    return InputError(f"Found {_report(listing, unreadable)}\n{fix}")
