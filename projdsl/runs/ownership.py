"""Recognition of the files that a run wrote, by their content. A run replaces or deletes no other file."""

import hashlib
import json
import zlib
from pathlib import Path

from projdsl.runs.checkpoint import CURRENT, PREVIOUS, is_envelope

RESULT = "result.json"
DATA_FILES = (RESULT, CURRENT, PREVIOUS)

_RESULT_KEYS = {"finished", "phases", "config"}
_PNG_TRAILER_SIZE = 12  # the IEND chunk


def is_run_output(path: Path) -> bool:
    """Whether `path` is a result, a checkpoint or an unmodified picture that a run wrote under that name."""
    if not path.is_file():
        return False
    content = path.read_bytes()
    if path.name == RESULT:
        return _is_result(content)
    if path.name in DATA_FILES:
        return is_envelope(content)
    signature_end = len(content) - _PNG_TRAILER_SIZE
    signature_start = signature_end - len(_build_signature_chunk(b"", path.name))
    return content == sign_png(content[:signature_start] + content[signature_end:], path.name)


def sign_png(image: bytes, file_name: str) -> bytes:
    """Add a text chunk with a checksum of `image` and `file_name`, which an edit or a rename invalidates."""
    return image[:-_PNG_TRAILER_SIZE] + _build_signature_chunk(image, file_name) + image[-_PNG_TRAILER_SIZE:]


def _build_signature_chunk(image: bytes, file_name: str) -> bytes:
    chunk_type = b"tEXt"
    data = b"projdsl\0" + hashlib.sha256(file_name.encode(errors="replace") + image).hexdigest().encode()
    return len(data).to_bytes(4) + chunk_type + data + zlib.crc32(chunk_type + data).to_bytes(4)


def _is_result(content: bytes) -> bool:
    try:
        result = json.loads(content)
    except (ValueError, RecursionError):
        return False
    return isinstance(result, dict) and result.keys() >= _RESULT_KEYS
