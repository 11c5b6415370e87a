"""Find the type and the size of a file of tokens: raw, .npy, llm.c's or Megatron's."""

import json
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from multinode.errors import InputError

LLM_C = {20240520: "<u2", 20240801: "<u4"}  # the tokens' type, by the header's magic number
MEGATRON = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}  # by the code in the .idx file


class Shard(NamedTuple):
    file: Path
    dtype: str
    offset: int  # bytes
    tokens: int
    about: dict[str, Any] = {}  # what `multinode tokenize` has written after the array


def describe(file: Path, token_dtype: str | None) -> Shard:
    if file.suffix.lower() not in (".bin", ".npy"):
        raise InputError(f"{file} cannot be read in parts: unpack it, and keep token files apart from text")
    size, index = file.stat().st_size, file.with_suffix(".idx")
    with file.open("rb") as opened:
        head = opened.read(2**16)
    magic = int.from_bytes(head[:4], "little")
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        shard = describe_npy(file)
    elif magic in LLM_C and size >= 1024:
        shard = Shard(file, LLM_C[magic], 1024, struct.unpack_from("<I", head, 8)[0])
    elif index.exists():
        with index.open("rb") as opened:
            header = opened.read(18)
        if not header.startswith(b"MMIDIDX") or len(header) < 18 or header[17] not in MEGATRON:
            raise InputError(f"{index} is not Megatron's index of a file of tokens")
        shard = raw(file, MEGATRON[header[17]])
    else:
        if not token_dtype and size % 4 == 0 and looks_wider(head):
            raise InputError(
                f"{file} does not say its type, and read as uint16, every second token is almost zero. "
                "Pass --token_dtype=uint32, or int64, or uint16 if that is right."
            )
        shard = raw(file, np.dtype(token_dtype or "uint16").newbyteorder("<").str)
    if token_dtype and np.dtype(shard.dtype).itemsize != np.dtype(token_dtype).itemsize:
        raise InputError(
            f"--token_dtype={token_dtype}, but {file} says that it has {np.dtype(shard.dtype).name}"
        )
    if (needed := shard.offset + shard.tokens * np.dtype(shard.dtype).itemsize) > size:
        raise InputError(f"{file} is cut short: its header promises {needed:,} bytes, and it has {size:,}")
    return shard


def looks_wider(head: bytes) -> bool:
    """Whether tokens that are read as 16 bits seem to be wider.

    A vocabulary has under a million tokens, so the upper half of a 32-bit token is always below 16.
    """
    low, high = np.frombuffer(head, "<u2").reshape(-1, 2).max(axis=0, initial=0)
    return bool(high < 16 and low > high)


def raw(file: Path, dtype: str) -> Shard:
    tokens, left = divmod(file.stat().st_size, np.dtype(dtype).itemsize)
    if left:
        raise InputError(
            f"{file} has an odd number of bytes for {np.dtype(dtype).name} tokens. It is cut short, or needs "
            "another --token_dtype."
        )
    return Shard(file, dtype, 0, tokens)


def describe_npy(file: Path) -> Shard:
    try:
        array = np.load(file, mmap_mode="r")
    except (ValueError, EOFError) as error:
        raise InputError(f"{file} is cut short, or is no array of numbers: {error}") from None
    if array.dtype.kind not in "iu" or not array.flags.c_contiguous:
        raise InputError(
            f"{file} has {array.dtype.name}, or is in Fortran's order. Tokens are whole numbers."
        )
    with file.open("rb") as opened:
        opened.seek(array.offset + array.nbytes)
        rest = opened.read(2**16)
    if rest and not (rest.startswith(b'{"tokenizer"') and rest.endswith(b"}")):
        raise InputError(f"{file} goes on after its first array. Save each array in a file of its own.")
    return Shard(file, array.dtype.str, array.offset, array.size, json.loads(rest or "{}"))


def write_header(file: Any, dtype: str, tokens: int) -> None:
    """Write a .npy header. Its length is the same for any count, so it can be overwritten at the end."""
    file.seek(0)
    np.lib.format.write_array_header_1_0(file, {"descr": dtype, "fortran_order": False, "shape": (tokens,)})


def refuse_mixed(shards: list[Shard]) -> None:
    names = {shard.about["tokenizer"]: shard.file for shard in shards if shard.about}
    if len(names) > 1:
        raise InputError(
            "--data mixes tokenizers: " + ", ".join(f"{file} has {name}" for name, file in names.items())
        )


def refuse_unfinished(folder: Path, shards: list[Shard]) -> None:
    """Refuse a folder that `multinode tokenize` has not finished. `shards` are all those in the folder."""
    for plan, total in {
        shard.about["plan"]: shard.about["shards"] for shard in shards if shard.about
    }.items():
        if (found := sum(shard.about.get("plan") == plan for shard in shards)) < total:
            raise InputError(
                f"{folder} has {found} of {total} shards. Run the same `multinode tokenize` again to finish "
                f"it, or train on these with --data='{folder}/*.npy'."
            )
