"""Tell what a path holds and hand it to its reader, and the data sets that need no file."""

import contextlib
import os
import warnings
import zipfile
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from funcgan._files import PathLike
from funcgan.data import _array_files
from funcgan.data._arrays import from_array, has_unknown_depth
from funcgan.data._image_files import SUFFIXES, find_images, read_images
from funcgan.data._items import Images, Items, Labels, as_numpy, encode_labels
from funcgan.data._options import Options, checked_range, option
from funcgan.data._table import Scaling, Table, fit_scaling, rescaled
from funcgan.errors import FuncganWarning, InputError

Source = str | os.PathLike[str] | np.ndarray | torch.Tensor
Readers = dict[str | None, Callable[[Options], Images | Table]]  # by split; None where there are no splits

_WORKBOOKS = {".xlsx", ".xlsm", ".xls", ".ods", ".numbers"}
_PICKLES = {".pkl", ".pickle", ".pt", ".pth"}
_POINTS = 100_000
_SIGMA = 0.01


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
    skip_notes: bool | None = None,
) -> Images | Table:
    """Read images or a table as a Dataset of float32 tensors in [-1, 1].

    Args:
        path: An image folder, zip or file; an idx file or folder; .npz or .npy; a text table; an array or
            tensor; or one of "digits", "slanted-digits", "ring", "grid" and "swissroll".
        size: A side or (height, width). Images are resized to cover it, then cropped at the centre.
            By default images of one size keep it, and mixed sizes become 64.
        channels: 1, 3, or 4 to keep alpha. By default files get 1 if all are grey and otherwise 3.
        label: A table's label column, by name or index.
        split: "train" (the default), "val" or "test", where `splits(path)` has it.
        skip_unreadable: Leave out image files that cannot be decoded, with a warning.
        layout: "NCHW", "NHWC" or "NHW", where an array's shape does not tell.
        value_range: The values of black and white, where the pixels do not tell.
        decimal: A table's decimal mark, "." or ",", where its numbers do not tell.
        header: Whether a table's first row names the columns, where its cells do not tell.
        encoding: A table's encoding, if it is none of UTF-8, UTF-16, UTF-32 and Windows-1252.
        skip_notes: Whether to skip a table's rows that may be data or a comment, a rule or a summary.
    """
    value_range = checked_range(value_range)
    options = Options(
        size, channels, label, skip_unreadable, layout, value_range, decimal, header, encoding, skip_notes
    )
    source = _as_array(path)
    data = _read(source, split, options)
    if not isinstance(source, np.ndarray) or (isinstance(data, Images) and has_unknown_depth(source)):
        data.read_earlier = partial(_read, source, split, replace(options, earlier=True))
    return data


def splits(path: Source) -> tuple[str, ...]:
    """Which of "train", "val" and "test" a source has. Empty if it is one undivided set.

    Args:
        path: Anything that `load` reads.
    """
    with reading(path):
        return tuple(split for split in _readers(path, earlier=False) if split)


def earlier_reading(data: Items) -> Images | Table | None:
    """The source of `data` as version 0.1.0 read it, if that gave other items, labels or another range."""
    with warnings.catch_warnings(action="ignore", category=FuncganWarning), contextlib.suppress(InputError):
        if data.read_earlier and (earlier := data.read_earlier()).describe() != data.describe():
            return earlier
    return None


def as_begun(data: Images | Table, fingerprints: Collection[str]) -> Images | Table:
    """`data`, or its earlier reading if that is among the `fingerprints` of a run's data sets."""
    if fingerprints and data.describe()["fingerprint"] not in fingerprints:
        earlier = earlier_reading(data)
        if earlier is not None and earlier.describe()["fingerprint"] in fingerprints:
            warn_of_earlier_reading(data, earlier)
            return earlier
    return data


def warn_of_earlier_reading(data: Items, earlier: Items) -> None:
    warnings.warn(
        f"This run keeps its data as funcgan 0.1.0 read it: {earlier}. That reading had wrong items, labels "
        f"or brightness. A new run, which can start from these weights (--init-from), gets {data}.",
        FuncganWarning,
        stacklevel=3,
    )


def _read(path: Source, split: str | None, options: Options) -> Images | Table:
    with reading(path):
        readers = _readers(path, options.earlier)
        if split is None or (split == "train" and None in readers):
            return next(iter(readers.values()))(options)
        if split not in readers:
            choice = "Leave out" if None in readers else f"Choose {' or '.join(map(str, readers))} for"
            name = path if isinstance(path, str | os.PathLike) else "An array"
            raise InputError(f"{name} has no {split!r} split. {choice} {option('split')}.")
        return readers[split](options)


@contextlib.contextmanager
def reading(path: Source) -> Iterator[None]:
    try:
        yield
    except (*_array_files.DAMAGED, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is damaged or cut short ({error}). Copy or download it again.") from error
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or path}: {error.strerror or error}.") from error


def _as_array(source: Source) -> PathLike | np.ndarray:
    return as_numpy(source) if isinstance(source, torch.Tensor) else source


def _readers(source: Source, earlier: bool) -> Readers:
    source = _as_array(source)
    if isinstance(source, np.ndarray):
        return {None: partial(from_array, source, None, name="The array")}
    if not isinstance(source, str | os.PathLike) or source == "":
        raise InputError(
            f"load() takes a path, a built-in name, an array or a tensor, not {source!r:.60}. "
            "Pass a Dataset of your own straight to Batches."
        )
    path = Path(source).expanduser()
    name = os.fspath(source)
    if name in BUILT_IN and (isinstance(source, str) or not path.exists()):
        return {None: partial(_built_in, name)}
    if not path.exists():
        raise InputError(f"{source} does not exist. Give a file, a folder, or one of {', '.join(BUILT_IN)}.")
    return _folder_readers(path, earlier) if path.is_dir() else _file_readers(path, earlier)


def _folder_readers(folder: Path, earlier: bool) -> Readers:
    if files := _array_files.idx_files(folder):
        return {name: partial(_idx_images, files[name], files) for name in ("train", "test") if name in files}
    tables = [path for path in folder.glob("*.tra") if not path.name.startswith(".")]
    return _file_readers(tables[0], earlier) if len(tables) == 1 else _image_readers(folder, earlier)


def check_file(path: Path) -> None:
    suffix = path.suffix.lower()
    if not path.exists() or path.is_dir():
        raise InputError(f"There is no file {path}. Give a table's path (--data on the command line).")
    if not path.is_file():
        raise InputError(f"{path} is a pipe or a device. Save its content to a file first.")
    if suffix in _WORKBOOKS:
        raise InputError(f"{path} is a spreadsheet workbook. Save the sheet as CSV and give that file.")
    if suffix in _PICKLES:
        raise InputError(
            f"{path} is a pickle, which can run code and is never loaded. Save it as .npz or .npy."
        )


def _file_readers(path: Path, earlier: bool) -> Readers:
    check_file(path)
    suffix = path.suffix.lower()
    if suffix == ".zip" or suffix in SUFFIXES:
        return _image_readers(path, earlier)
    if suffix == ".npy":
        return {None: lambda options: from_array(_array_files.read_npy(path), None, options, str(path))}
    if suffix == ".npz":
        return {split: partial(_npz, path, split) for split in _array_files.npz_splits(path) or [None]}
    if _array_files.is_idx(path):
        return {None: partial(_idx_images, path, {})}
    if suffix == ".tra" and (test := path.with_suffix(".tes")).is_file():
        return {"train": partial(_text, path, test), "test": partial(_text, test, path, scale_as_other=True)}
    return {None: partial(_text, path, None)}


def _image_readers(path: Path, earlier: bool) -> Readers:
    listings = find_images(path, earlier)
    return {split: partial(read_images, listing) for split, listing in listings.items()}


def _built_in(name: str, options: Options) -> Images | Table:
    if Path(name).exists():
        message = f"Using the built-in {name!r}. For the file or folder of that name, write ./{name}."
        warnings.warn(message, FuncganWarning, stacklevel=3)
    if name in PICTURES:
        pixels, labels = PICTURES[name]()
        return from_array(pixels, labels, replace(options, value_range=options.value_range or (0, 16)), name)
    options.check_for("the 2-D toys")
    return TOYS[name]()


def _idx_images(path: Path, splits: dict[str, Path], options: Options) -> Images | Table:
    labels = _array_files.read_idx_labels(path, [other for other in splits.values() if other != path])
    like = None if splits.get("train", path) == path else partial(_array_files.read_idx, splits["train"])
    return from_array(_array_files.read_idx(path), labels, options, str(path), like)


def _npz(path: Path, split: str | None, options: Options) -> Images | Table:
    array = _array_files.read_npz(path, split)
    follows = split == "test" and "train" in _array_files.npz_splits(path)
    like = partial(_array_files.read_npz, path, "train") if follows else None
    data = from_array(array, _array_files.read_npz_labels(path, split, array.shape), options, str(path), like)
    if isinstance(data, Table) and follows:
        train = _npz(path, "train", options)
        if isinstance(train, Table):
            return rescaled(data, train.scaling)
    return data


def _text(path: Path, other: Path | None, options: Options, scale_as_other: bool = False) -> Table:
    """One table. `other` is the other split: both number their classes alike and share one scaling."""
    from funcgan.data._numbers import read_table  # It imports pandas.

    options.check_for("text tables")
    own = read_table(path, options)
    needed = other is not None and (scale_as_other or own.labels is not None)
    sibling = read_table(other, options) if other and needed else own
    if len(sibling.columns) != len(own.columns):
        raise InputError(f"{path} and {other} differ in their number of columns. Give both the same.")
    labels = (
        None if own.labels is None or sibling.labels is None else encode_labels(own.labels, sibling.labels)
    )
    return Table(own.values, own.columns, labels, fit_scaling((sibling if scale_as_other else own).values))


# The built-in data sets.


def digits() -> tuple[np.ndarray, Labels]:
    """scikit-learn's 1797 handwritten digits: (N, 8, 8) with values 0..16."""
    from sklearn.datasets import load_digits

    bunch = load_digits()
    return bunch.images.astype(np.uint8), encode_labels(bunch.target)


def slanted_digits() -> tuple[np.ndarray, Labels]:
    """The same digits in a second domain: (N, 16, 16), slanted, with a margin, and 0..16 as well."""
    from scipy.ndimage import affine_transform

    pixels, labels = digits()
    to_source = np.array([[0.55, 0.0], [0.18, 0.6]])
    offset = 3.5 - to_source @ (7.5, 7.5)
    warped = [
        affine_transform(image, to_source, offset, (16, 16), order=1, mode="grid-constant")
        for image in pixels.astype(np.float64)
    ]
    # The small addend keeps exact halves from rounding either way on different machines.
    return np.floor(np.stack(warped) + 0.500001).astype(np.uint8), labels


def ring() -> Table:
    angles = 2 * np.pi * np.arange(8) / 8
    return _mixture(np.stack([np.cos(angles), np.sin(angles)], axis=1))


def grid() -> Table:
    ticks = np.linspace(-1, 1, 5)
    return _mixture(np.array([(x, y) for x in ticks for y in ticks]))


def swissroll() -> Table:
    turn = np.random.RandomState(1).uniform(1.5 * np.pi, 4.5 * np.pi, _POINTS)
    return _toy(np.stack([turn * np.cos(turn), turn * np.sin(turn)], axis=1) / 15, None)


TOYS = {"ring": ring, "grid": grid, "swissroll": swissroll}
PICTURES = {"digits": digits, "slanted-digits": slanted_digits}
BUILT_IN = (*PICTURES, *TOYS)


def _mixture(centres: np.ndarray) -> Table:
    component = np.arange(_POINTS) % len(centres)
    return _toy(centres[component], encode_labels(component))


def _toy(centres: np.ndarray, labels: Labels | None) -> Table:
    # RandomState's stream is frozen, and rounding hides libm's last bit: the fingerprint is portable.
    points = centres + _SIGMA * np.random.RandomState(0).standard_normal(centres.shape)
    return Table(points.round(6), ("x", "y"), labels, Scaling((-1, -1), (1, 1)))
