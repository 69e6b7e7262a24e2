"""The text to train on."""

import codecs
import gzip
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import records

HELP = "plain text, or JSON Lines with text or messages; may be gzipped (default: Python's manual)"
# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_GZIP_MARK = b"\x1f\x8b"
_VALIDATION_PARTS = 10


class Corpus(NamedTuple):
    """Bytes or tokens. Validation is the last tenth of the text."""

    training: Tensor
    validation: Tensor


def read_text(path: Path | None) -> bytes:
    """For a model of bytes. An empty line follows each record of JSON Lines."""
    content = _read(path)
    if isinstance(content, bytes):
        return content
    return "".join(f"{record.text}\n\n" for record in content).encode()


def read_tokens(path: Path | None, tokenizer: Any) -> list[int]:
    content = _read(path)
    if not isinstance(content, bytes):
        return [token for record in content for token in records.tokens_of(record, tokenizer)]
    try:
        return tokenizer(content.decode(), add_special_tokens=False, verbose=False).input_ids
    except UnicodeError as error:
        raise ValueError(f"cannot read {path}: {error}; save it as UTF-8") from error


def _read(path: Path | None) -> bytes | list[records.Record]:
    """Line ends become "\\n". A file with a byte-order mark becomes UTF-8, and any other keeps
    its bytes."""
    if path is None:
        from pydoc_data.topics import topics

        return "\n".join(topics[name] for name in sorted(topics)).encode()
    try:
        text = path.read_bytes()
        if text.startswith(_GZIP_MARK):
            text = gzip.decompress(text)
        if encoding := next((name for mark, name in _MARKS.items() if text.startswith(mark)), None):
            text = text.decode(encoding).encode()
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is a damaged gzip file: {error}") from error
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeError as error:
        raise ValueError(f"cannot read {path}: {error}") from error
    if b"\0" in text:
        raise ValueError(
            f"{path} holds zero bytes, so it is not plain text; unpack it if it is an archive or "
            "compressed other than by gzip, and save it as UTF-8"
        )
    if not text.strip():
        raise ValueError(f"{path} is empty")
    text = text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return records.parse(path, text) if records.is_json_lines(path, text) else text


def load(path: Path | None, window: int) -> Corpus:
    data = torch.frombuffer(bytearray(read_text(path)), dtype=torch.uint8)
    return split(data, window, path, "bytes")


def split(data: Tensor, window: int, path: Path | None, unit: str) -> Corpus:
    if len(data) < (needed := _VALIDATION_PARTS * window):
        name = path or "the default text"
        raise ValueError(f"{name} is too short: it has {len(data)} {unit} and needs {needed}")
    cut = len(data) - len(data) // _VALIDATION_PARTS
    return Corpus(data[:cut], data[cut:])


def checksum(text: Corpus) -> int:
    """By which a resumed run knows its text."""
    return zlib.crc32(torch.cat(text).numpy().tobytes())


def random_windows(data: Tensor, count: int, window: int, generator: torch.Generator) -> Tensor:
    starts = torch.randint(len(data) - window + 1, (count,), generator=generator)
    return data.unfold(0, window, 1)[starts].long()


def spread_windows(data: Tensor, most: int, window: int) -> Tensor:
    """Up to `most` windows, evenly spread, that predict no byte twice."""
    windows = data.unfold(0, window, window - 1)
    return windows[:: -(-len(windows) // most)].long()
