"""The checksum of a model file, which detects accidental damage. It does not depend on the JSON's formatting."""

import hashlib
import json
from typing import Any

import msgspec

CHECKSUM_KEY = "checksum"


def _convert_numbers(value: Any) -> Any:
    """Every number becomes a float, since JSON tools rewrite 1.0 as 1."""
    if isinstance(value, dict):
        return {key: _convert_numbers(item) for key, item in value.items()}
    if not isinstance(value, list):
        return float(str(value)) if type(value) is int else value  # as parsed text, a huge one is inf
    try:
        return msgspec.convert(value, list[float | str | bool | None])
    except msgspec.ValidationError:  # it has nested lists or objects
        return list(map(_convert_numbers, value))


def _compute_checksum(document: dict[str, Any]) -> str:
    return hashlib.sha256(msgspec.msgpack.encode(document, order="sorted")).hexdigest()


def append_checksum(content: bytes) -> bytes:
    """`content` is a JSON object that has no checksum yet."""
    checksum = _compute_checksum(_convert_numbers(msgspec.json.decode(content)))
    return content.removesuffix(b"}") + f',"{CHECKSUM_KEY}":"{checksum}"}}'.encode()


def validate_checksum(text: str) -> None:
    document = json.loads(text, parse_int=float)  # unlike msgspec, it keeps the sign of a -0.0 rewritten as -0
    if document.pop(CHECKSUM_KEY, None) != _compute_checksum(document):
        raise ValueError("its checksum does not match its contents, which changed after it was saved")
