"""Decode blocks of bytes to text, and reject those that are not in the expected encoding."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import webencodings

from lmtrain.errors import InputError

# About 1 in 6 Chinese characters in GBK is also a valid two-byte UTF-8 sequence.
_MIN_UTF_8_CHARACTER_COUNT = 8
_NON_ASCII_CHARACTER = re.compile(r"[^\0-\x7f]")
# An accented letter in a Latin word, or a sequence of three or four bytes.
_TYPICAL_UTF_8 = re.compile(r"[a-z][\xc0-\u017f]|[\xc0-\u017f][a-z]|[^\0-\u07ff]")


class EncodingError(InputError):
    """Report that a file is not text in the expected encoding. `args` is (problem, hint)."""

    def __str__(self) -> str:
        return ". ".join(self.args)


class BinaryFileError(EncodingError):
    """Report that a file contains NUL characters and therefore is not text."""


def is_utf_8(encoding: str) -> bool:
    return codecs.lookup(encoding).name in ("utf-8", "utf-8-sig")


def reject_utf_8(blocks: Iterator[bytes], source: Path | str, encoding: str) -> Iterator[bytes]:
    """Yield `blocks`, but raise once those read so far are UTF-8 that `encoding` misdecodes."""
    decoder, non_ascii_count = codecs.getincrementaldecoder("utf-8")(), 0
    for index, block in enumerate(() if is_utf_8(encoding) else blocks):
        try:
            text = decoder.decode(block)
        except UnicodeDecodeError:
            text = None
        if text is None or (index == 0 and block.startswith(codecs.BOM_UTF8)):
            yield block
            break
        non_ascii_count += len(_NON_ASCII_CHARACTER.findall(text))
        if non_ascii_count >= _MIN_UTF_8_CHARACTER_COUNT or _is_typical_utf_8(text, encoding):
            raise EncodingError(
                f"{source} has UTF-8 text, which data.encoding={encoding} would misdecode",
                "Set data.encoding=utf-8, and convert any text in other encodings to UTF-8",
            )
        yield block
    yield from blocks


def _is_typical_utf_8(text: str, encoding: str) -> bool:
    """Return whether the few non-ASCII characters of `text` are unlikely to be valid by chance."""
    if "\n".encode(encoding) != b"\n":  # in UTF-16 and UTF-32, any short byte sequence is likely
        return False
    characters = _NON_ASCII_CHARACTER.findall(text)
    is_in_code_page = any(len(c.encode(encoding, "ignore")) == 1 for c in characters)
    return is_in_code_page or bool(characters and _TYPICAL_UTF_8.search(text))


def decode_text(
    blocks: Iterator[bytes], source: Path | str, encoding: str, error_hint: str
) -> Iterator[str]:
    newline_decoder = io.IncrementalNewlineDecoder(None, translate=True)
    binary_file_error = BinaryFileError(
        f"{source} is binary, expected {encoding} text",
        f"If it is an archive, extract it; if it is a document, export it as plain text. "
        f"{error_hint}",
    )
    line_number = 1
    try:
        for chunk in _decode_with_bom_detection(blocks, encoding):
            if "\0" in chunk:
                raise binary_file_error
            text = newline_decoder.decode(chunk)
            line_number += text.count("\n")
            yield text
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):
            if b"\0" in error.object:
                raise binary_file_error from None
            line_number += error.object[: error.start].count(b"\n")
        raise EncodingError(
            f"{source} is not {encoding} text, at line {line_number}", error_hint
        ) from None
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise InputError(
            f"{source} is truncated or is not a valid gzip file. Download it again or, if it is "
            "plain text, remove the .gz extension"
        ) from None
    yield newline_decoder.decode("", final=True)


def _decode_with_bom_detection(blocks: Iterator[bytes], encoding: str) -> Iterator[str]:
    first_block = next(blocks, b"")
    blocks = chain([first_block], blocks)
    # iter_decode buffers 3 bytes to detect a BOM, which would delay a shorter interactive line.
    # It also mistakes the BOM of UTF-32 for that of UTF-16.
    is_short_line = len(first_block) < 3 and first_block.endswith(b"\n")
    if is_short_line or codecs.lookup(encoding).name == "utf-32":
        return codecs.iterdecode(blocks, encoding)
    fallback_encoding = webencodings.Encoding(encoding, codecs.lookup(encoding))
    chunks: Iterator[str] = webencodings.iter_decode(blocks, fallback_encoding, errors="strict")[0]
    return chunks
