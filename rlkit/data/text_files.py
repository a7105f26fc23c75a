"""From a file's bytes to its text, with a message of its own for each kind of file that is mistaken for data."""

import gzip
import json
import re
import zlib
from pathlib import Path

from rlkit.common.errors import InputError
from rlkit.data import limits

EXPORT = "Save the sheet as CSV (UTF-8)."
UNPACK = "Unpack it; only gzip is read directly."
# File-type libraries know neither Arrow nor Parquet, and take a table that begins with `BMI` for a picture.
NOT_TEXT = {
    rb"PK\x03\x04.*?(xl/|\[Content_Types\]|opendocument)": f"an Excel or OpenDocument workbook. {EXPORT}",
    rb"\xd0\xcf\x11\xe0": f"an Excel workbook. {EXPORT}",
    rb"PK\x03\x04": f"a zip archive or a workbook. {UNPACK}",
    rb"BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|.{257}ustar[\0 ]": f"a compressed file or an archive. {UNPACK}",
    rb"%PDF-": "a PDF document. Export the rows as CSV or JSON Lines.",
    rb"PAR1.*\0": "a compressed Parquet file. Unpack it.",
    rb"ARROW1|\xff\xff\xff\xff": "an Arrow file. Name the folder that `save_to_disk` wrote, or save it as Parquet.",
}
NOT_ROWS = {
    r"[,;|\s]*+\Z": "empty. Add rows, or name another file.",
    r"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull` to fetch the file.",
    r"<(!doctype html|html|head|body|table|meta|!--)": "an HTML page, not data. Download the raw file instead.",
    r"```": "a Markdown code block. Remove the lines of backticks around the rows.",
    r"<\?xml": "an XML document. Export the rows as CSV or JSON Lines.",
}


class WrongEncoding(InputError):
    """A file's bytes are not text in the encoding that the recipe key `key` names, or in Unicode if that is unset."""

    key: str


def read_text(path: Path, encoding: str | None, key: str) -> str:
    """The file's text, with every line ending in a bare line feed. `key` is the recipe key that names `encoding`."""
    data = _read_bytes(path)
    for signature, what in NOT_TEXT.items():
        if re.match(signature, data[:4096], re.DOTALL):
            raise InputError(f"{path} is {what}")
    text = _decode(data, path, encoding, key).replace("\r\n", "\n").replace("\r", "\n")
    # Joined files have a byte-order mark at the start of each part.
    text = text.lstrip("\ufeff").replace("\n\ufeff", "\n")
    for opening, what in NOT_ROWS.items():
        if re.match(rf"\s*+{opening}", text, re.IGNORECASE):
            raise InputError(f"{path} is {what}")
    if (position := text.find("\0")) >= 0:
        line = text.count("\n", 0, position) + 1
        raise InputError(f"{path}, line {line}: binary data, not text. Save the rows as UTF-8 CSV or JSON Lines.")
    return text


def _read_bytes(path: Path) -> bytearray:
    data = bytearray()
    with path.open("rb") as file:
        zipped = file.peek(2).startswith(b"\x1f\x8b")
        stream = gzip.GzipFile(fileobj=file) if zipped else file
        size = 0 if zipped else path.stat().st_size
        try:
            while max(size, len(data)) <= limits.MAX_TEXT_BYTES:
                if not (block := stream.read(1 << 20)):
                    return data
                data += block
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise InputError(f"{path} is a damaged gzip file ({error}). Download or compress it again.") from error
    raise InputError(f"{path} holds more than {limits.MAX_TEXT_BYTES:,} bytes of text. Save it as Parquet.")


def _decode(data: bytearray, path: Path, encoding: str | None, key: str) -> str:
    """Code pages are never guessed: nearly any bytes are valid in each, and give other letters."""
    # Not specific to JSON: it tells UTF-8, UTF-16 and UTF-32 apart by a byte-order mark or zero bytes.
    encoding = encoding or json.detect_encoding(data)
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(encoding, "replace").count("\n") + 1
        refusal = WrongEncoding(
            f"{path}, line {line}: not valid {encoding.removesuffix('-sig').upper()}. Save the file as UTF-8, or name "
            f"its encoding in `{key}`, such as cp1252 for Western European Windows or cp1250 for Central European."
        )
        refusal.key = key
        raise refusal from error
    except (LookupError, UnicodeError) as error:
        raise InputError(f"`{key}: {encoding}` is no encoding of text. Use Python's name, such as cp1252.") from error
