"""Writing a file whole or not at all, and reading an .npz that may be damaged or foreign."""

import math
import os
import stat
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, TypeAlias

import numpy as np

from npseq2seq.arrays import Array
from npseq2seq.errors import InputError

FilePath: TypeAlias = str | os.PathLike[str]


def _draft_of(path: str, suffix: str = "partial") -> str:
    """Where `path` is written first. The name is fixed, so a killed writer leaves one at most."""
    folder, name = os.path.split(path)
    return os.path.join(folder, f".{name}.{suffix}")


def _create(draft: str) -> IO[bytes]:
    with suppress(FileNotFoundError):
        os.unlink(draft)
    return open(draft, "xb")


def _is_stream(path: FilePath) -> bool:
    """A pipe or a device, such as /dev/stdout, must be written to, not replaced."""
    return os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)


def check_writable(path: FilePath) -> None:
    """Raise InputError now if `atomic_write(path)` would fail to start later."""
    if os.path.isdir(path) or not os.path.basename(path):
        raise InputError(f"cannot write {path}: it names a folder, not a file")
    if _is_stream(path):
        return
    draft = _draft_of(os.path.realpath(path), "probing")  # another run may be writing its draft
    if not os.path.isdir(os.path.dirname(draft)):
        raise InputError(f"cannot write {path}: its folder does not exist")
    try:
        _create(draft).close()
        os.unlink(draft)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error


@contextmanager
def atomic_write(path: FilePath) -> Iterator[IO[bytes]]:
    """Open a draft beside `path`, and move it over `path` once it is whole and on the disk."""
    if _is_stream(path):
        with open(path, "wb") as stream:
            yield stream
        return
    final = os.path.realpath(path)
    draft = _draft_of(final)
    try:
        with _create(draft) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        with suppress(FileNotFoundError):
            os.chmod(draft, stat.S_IMODE(os.stat(final).st_mode))
        os.replace(draft, final)
    except OSError as error:  # name the user's file, not the draft
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from error
    finally:
        with suppress(OSError):
            os.unlink(draft)


def read_npz(
    path: FilePath, *, limit: int, wanted: Callable[[str], bool] = lambda name: True
) -> dict[str, Array]:
    """The `wanted` arrays of an .npz, without pickle, if they unpack to `limit` bytes at most."""
    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                members = {m.filename.removesuffix(".npy"): m for m in archive.infolist()}
                members = {name: member for name, member in members.items() if wanted(name)}
                size = sum(member.file_size for member in members.values())
                if size > limit:
                    raise InputError(f"{path} unpacks to {size:,} bytes; the limit is {limit:,}")
                return {name: _read_member(archive, member) for name, member in members.items()}
        except InputError:
            raise
        except Exception as error:  # zipfile, zlib and NumPy's parser each have their own kinds
            cause = " ".join(str(error).split())[:200] or type(error).__name__
            raise InputError(f"{path} is damaged, or is not an .npz file ({cause})") from error


def _read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Array:
    """One array. NumPy allocates whatever a header claims, so the claim is checked first."""
    with archive.open(member) as stream:
        if np.lib.format.read_magic(stream) == (1, 0):
            shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
        else:
            shape, _, dtype = np.lib.format.read_array_header_2_0(stream)
        if dtype.hasobject:
            raise ValueError(f"{member.filename} holds pickled objects, which are never loaded")
        if stream.tell() + math.prod(shape) * dtype.itemsize != member.file_size:
            raise ValueError(f"{member.filename} is not the size that its header gives")
        stream.seek(0)
        return np.lib.format.read_array(stream, allow_pickle=False)
