"""Tell what a path holds, and hand it to its reader."""

import contextlib
import os
import warnings
import zipfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from funcgan.data import _builtin, _idx, _listing, _numpy_files
from funcgan.data._arrays import from_array
from funcgan.data._image_files import read_images
from funcgan.data._images import Images
from funcgan.data._labels import encode
from funcgan.data._options import Options, option
from funcgan.data._table import Table, fit_scaling
from funcgan.data._text_table import read_table
from funcgan.errors import FuncganWarning, InputError

Source = str | os.PathLike[str] | np.ndarray | torch.Tensor
Readers = dict[str | None, Callable[[Options], Images | Table]]  # by split; None where there are no splits

_WORKBOOKS = {".xlsx", ".xlsm", ".xls", ".ods", ".numbers"}
_PICKLES = {".pkl", ".pickle", ".pt", ".pth"}


def load(
    path: Source,
    size: int | Sequence[int] | None = None,
    channels: int | None = None,
    label: str | int | None = None,
    *,
    split: str | None = None,
    skip_unreadable: bool = False,
    layout: str | None = None,
    value_range: tuple[float, float] | None = None,
    decimal: str | None = None,
    header: bool | None = None,
    encoding: str | None = None,
) -> Images | Table:
    """Read images or a table as a Dataset of float32 tensors in [-1, 1].

    Args:
        path: An image folder, zip or file; an idx file or folder; .npz or .npy; a text table; an array or
            tensor; or one of "digits", "slanted-digits", "ring", "grid" and "swissroll".
        size: A side or (height, width). Images are resized to cover it, then cropped at the centre.
            By default images of one size keep it, and mixed sizes become 64.
        channels: 1, 3, or 4 to keep alpha. By default files get 1 if all are grey and otherwise 3.
        label: A table's label column, by name or index.
        split: "train" (the default) or "test", where `splits(path)` has it.
        skip_unreadable: Leave out image files that cannot be decoded, with a warning.
        layout: "NCHW", "NHWC" or "NHW", where an array's shape does not tell.
        value_range: The values of black and white, where the pixels do not tell.
        decimal: A table's decimal mark, "." or ",", where its numbers do not tell.
        header: Whether a table's first row names the columns, where its cells do not tell.
        encoding: A table's encoding, if it is none of UTF-8, UTF-16, UTF-32 and Windows-1252.
    """
    options = Options(size, channels, label, skip_unreadable, layout, value_range, decimal, header, encoding)
    with _reading(path):
        readers = _readers(path)
        if split is None or (split == "train" and None in readers):
            return next(iter(readers.values()))(options)
        if split not in readers:
            choice = "Leave out" if None in readers else f"Choose {' or '.join(map(str, readers))} for"
            name = path if isinstance(path, str | os.PathLike) else "An array"
            raise InputError(f"{name} has no {split!r} split. {choice} {option('split')}.")
        return readers[split](options)


def splits(path: Source) -> tuple[str, ...]:
    """Which of "train" and "test" `path` has. Empty if it is one undivided set."""
    with _reading(path):
        return tuple(split for split in _readers(path) if split)


@contextlib.contextmanager
def _reading(path: Source) -> Iterator[None]:
    try:
        yield
    except (*_idx.DAMAGED, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is damaged or cut short ({error}). Copy or download it again.") from error
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or path}: {error.strerror or error}.") from error


def _readers(source: Source) -> Readers:
    if isinstance(source, torch.Tensor):
        source = source.detach().cpu()
        source = (source.float() if source.dtype == torch.bfloat16 else source).numpy()
    if isinstance(source, np.ndarray):
        return {None: partial(from_array, source, None, name="The array")}
    if not isinstance(source, str | os.PathLike) or source == "":
        raise InputError(
            f"load() takes a path, a built-in name, an array or a tensor, not {source!r:.60}. "
            "Pass a Dataset of your own straight to Batches."
        )
    path = Path(source).expanduser()
    name = os.fspath(source)
    if name in _builtin.NAMES and (isinstance(source, str) or not path.exists()):
        return {None: partial(_built_in, name)}
    if not path.exists():
        raise InputError(
            f"{source} does not exist. Give a file, a folder, or one of {', '.join(_builtin.NAMES)}."
        )
    return _folder_readers(path) if path.is_dir() else _file_readers(path)


def _folder_readers(folder: Path) -> Readers:
    if files := _idx.find(folder):
        every = list(files.values())
        return {name: partial(_idx_images, files[name], every) for name in ("train", "test") if name in files}
    tables = [path for path in folder.glob("*.tra") if not path.name.startswith(".")]
    return _file_readers(tables[0]) if len(tables) == 1 else _image_readers(folder)


def _file_readers(path: Path) -> Readers:
    suffix = path.suffix.lower()
    if not path.is_file():
        raise InputError(f"{path} is a pipe or a device. Save its content to a file first.")
    if suffix in _WORKBOOKS:
        raise InputError(f"{path} is a spreadsheet workbook. Save the sheet as CSV and give that file.")
    if suffix in _PICKLES:
        raise InputError(
            f"{path} is a pickle, which can run code and is never loaded. Save it as .npz or .npy."
        )
    if suffix == ".zip" or suffix in _listing.SUFFIXES:
        return _image_readers(path)
    if suffix == ".npy":
        return {None: lambda options: from_array(_numpy_files.read_npy(path), None, options, str(path))}
    if suffix == ".npz":
        return {split: partial(_npz, path, split) for split in _numpy_files.npz_splits(path) or [None]}
    if _idx.is_idx(path):
        return {None: partial(_idx_images, path, [])}
    if suffix == ".tra" and (test := path.with_suffix(".tes")).is_file():
        return {"train": partial(_text, path, test), "test": partial(_text, test, path, scale_as_other=True)}
    return {None: partial(_text, path, None)}


def _image_readers(path: Path) -> Readers:
    listings = _listing.find_images(path)
    return {split: partial(read_images, listing) for split, listing in listings.items()}


def _built_in(name: str, options: Options) -> Images | Table:
    if Path(name).exists():
        message = f"Using the built-in {name!r}. For the file or folder of that name, write ./{name}."
        warnings.warn(message, FuncganWarning, stacklevel=3)
    if name in _builtin.PICTURES:
        pixels, labels = _builtin.PICTURES[name]()
        return from_array(pixels, labels, replace(options, value_range=options.value_range or (0, 16)), name)
    options.check_for("the 2-D toys")
    return _builtin.TOYS[name]()


def _idx_images(path: Path, every: list[Path], options: Options) -> Images | Table:
    labels = _idx.read_labels(path, [other for other in every if other != path])
    return from_array(_idx.read(path), labels, options, str(path))


def _npz(path: Path, split: str | None, options: Options) -> Images | Table:
    data = from_array(*_numpy_files.read_npz(path, split), options, str(path))
    if isinstance(data, Table) and split == "test" and "train" in _numpy_files.npz_splits(path):
        train = _npz(path, "train", options)
        if isinstance(train, Table):
            return data._scaled_as(train.scaling)
    return data


def _text(path: Path, other: Path | None, options: Options, scale_as_other: bool = False) -> Table:
    """One table. `other` is the other split: both number their classes alike and share one scaling."""
    options.check_for("text tables")
    own = read_table(path, options)
    needed = other is not None and (scale_as_other or own.labels is not None)
    sibling = read_table(other, options) if other and needed else own
    if len(sibling.columns) != len(own.columns):
        raise InputError(f"{path} and {other} differ in their number of columns. Give both the same.")
    labels = None if own.labels is None or sibling.labels is None else encode(own.labels, sibling.labels)
    return Table(own.values, own.columns, labels, fit_scaling((sibling if scale_as_other else own).values))
