"""JSON that may hold a client's text. That can have half an emoji in it, a lone surrogate, which msgspec refuses."""

import json

import msgspec

_encode, _decode = msgspec.json.Encoder(enc_hook=str).encode, msgspec.json.Decoder().decode


def to_json(value: object) -> bytes:
    try:
        return _encode(value)
    except UnicodeEncodeError:
        return json.dumps(value, default=str, separators=(",", ":")).encode()


def from_json(content: bytes) -> object:
    """Raises ValueError."""
    try:
        return _decode(content)
    except msgspec.DecodeError:
        return json.loads(content)
