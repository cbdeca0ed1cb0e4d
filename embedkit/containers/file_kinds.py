"""What a file is, from its first bytes, so that an error can say what was given in place of what was wanted."""

from .._system.files import OpenFile, StrPath

TELLING_BYTES = 512
LFS_POINTER = "a git-lfs pointer, not the data; fetch that with `git lfs pull`"

_LFS_START = b"version https://git-lfs."
_ZIP_START = b"PK\3\4"
_TAR_MARKS = b"ustar\0", b"ustar "  # at byte 257, in the POSIX and GNU formats
_TORCH_MAGIC = 0x1950A86A20F9469CFC6C
_CONVERT = "make a model of a checkpoint with `embedkit convert --config`"
_BY_START = {
    _LFS_START: LFS_POINTER,
    b"/annex/objects/": "a git-annex pointer, not the data; fetch that with `git annex get`",
    _ZIP_START: f"a zip archive, as torch.save and numpy.savez write; {_CONVERT}",
    b"\x80": "a pickle",
    b"PAR1": "a Parquet file",
    b"ARROW1": "an Arrow file",
    b"\x93NUMPY": "one NumPy array, with no name; numpy.savez writes named ones",
    b"\x89HDF": "an HDF5 file",
    b"\x1f\x8b": "compressed with gzip; unpack it first",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; unpack it first",
    b"\xfd7zXZ\0": "compressed with xz; unpack it first",
    b"<": "a web page or XML, as a failed download leaves",
    b"{": f"JSON; if it is the index of shards, {_CONVERT}",
}


def start_of(path: StrPath) -> bytes:
    return OpenFile(path).read(0, TELLING_BYTES)


def is_zip(start: bytes) -> bool:
    return start.startswith(_ZIP_START)


def is_old_torch(start: bytes) -> bool:
    """Whether it is in torch.save's format from before PyTorch 1.6, which begins with the pickle of one number."""
    in_binary = start.startswith(b"\x80") and _TORCH_MAGIC.to_bytes(10, "little") in start[:24]
    return in_binary or start.startswith(b"L%dL" % _TORCH_MAGIC)  # pickle protocols 0 and 1 spell it out


def is_safetensors(start: bytes) -> bool:
    return start[4:9] == b"\0\0\0\0{"  # the top half of the header's length, which tells it from any text


def is_lfs_pointer(start: bytes) -> bool:
    return start.startswith(_LFS_START)


def kind_of(start: bytes) -> str | None:
    """Words to follow "it is", if the start of the file tells."""
    if not start:
        return "empty"
    if is_safetensors(start):
        return "a safetensors file"
    if is_old_torch(start):
        return f"a file of torch.save; {_CONVERT}"
    if start[257:].startswith(_TAR_MARKS) and b"\0" in start[:257]:
        return "a tar archive; unpack it first"
    return next((words for magic, words in _BY_START.items() if start.lstrip().startswith(magic)), None)
