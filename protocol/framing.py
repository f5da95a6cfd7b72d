"""A frame is a four-byte length and a MessagePack list of messages."""

from array import array
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np

from protocol.message import Message

MAX_FRAME_BYTES = 1 << 28
FEW_IDS = 256  # that are packed sooner one by one


def _pack_ids(ids: "array[int]") -> list[int] | msgspec.Raw:
    """An array of token ids travels as a list. A long one is packed with no object for each id."""
    if len(ids) <= FEW_IDS:
        return ids.tolist()
    items = np.empty(len(ids), [("uint32", "u1"), ("id", ">u4")])
    items["uint32"], items["id"] = 0xCE, ids
    return msgspec.Raw(b"\xdd" + len(ids).to_bytes(4, "big") + items.tobytes())


_encoder = msgspec.msgpack.Encoder(enc_hook=_pack_ids)


class FrameError(Exception):
    """The bytes are not a frame, so nothing after them can be trusted."""


def encode_frame(messages: list[Message]) -> bytes:
    body = _encoder.encode(messages)
    return len(body).to_bytes(4, "big") + body


class FrameDecoder:
    def __init__(self, message_type: Any) -> None:
        self._decode = msgspec.msgpack.Decoder(list[message_type]).decode
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[list[Any]]:
        """Yields the messages of each frame that `data` completes."""
        buffer = self._buffer
        buffer += data
        while len(buffer) >= 4:
            end = 4 + int.from_bytes(buffer[:4], "big")
            if end > MAX_FRAME_BYTES:
                raise FrameError(f"a frame of {end} bytes is over the limit of {MAX_FRAME_BYTES}")
            if len(buffer) < end:
                return
            body = buffer[4:end]
            del buffer[:end]
            try:
                messages = self._decode(body)
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
                raise FrameError(f"a frame is malformed: {error}") from error
            yield messages
