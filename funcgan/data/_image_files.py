"""Decode a listing of image files once, into the cache."""

import errno
import hashlib
import math
import os
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
from PIL import Image
from tqdm import tqdm

from funcgan.data import _cache
from funcgan.data._decode import Header, decode, read_header
from funcgan.data._images import Images
from funcgan.data._labels import Labels
from funcgan.data._listing import SUFFIXES, Entry, Listing, opened
from funcgan.data._options import MAX_SIDE, Options, option
from funcgan.errors import FuncganWarning, InputError

MIXED_SIZE = (64, 64)

_NAMED = 20
_FILE_FAULTS = (None, errno.ENOENT, errno.EACCES, errno.ELOOP, errno.EINVAL)
_Unreadable = dict[str, str]  # the reason, by file name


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


def _build(listing: Listing, options: Options, sink: _cache.Sink) -> dict[str, Any]:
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


def _submit(work: Callable[[Entry], Any], entries: list[Entry]) -> Iterator[tuple[Entry, Future[Any]]]:
    """In order, and only a few files ahead, so that memory does not grow with the set."""
    workers = min(8, os.cpu_count() or 1)
    pending: deque[tuple[Entry, Future[Any]]] = deque()
    with ThreadPoolExecutor(workers) as pool:
        for entry in entries:
            pending.append((entry, pool.submit(work, entry)))
            if len(pending) > 2 * workers:
                yield pending.popleft()
        yield from pending


def _progress(items: Iterable[Any], total: int, title: str) -> Iterable[Any]:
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
