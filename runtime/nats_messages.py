"""Reports as NATS carries them: msgpack, cut into parts that fit the server's `max_payload`."""

import msgspec
from xxhash import xxh3_64_intdigest

from baton.runtime.events import Report

_VERSION = 1
_HEADER_BYTES = 32  # At least what a part adds to its data.
_MAX_UNFINISHED = 8


class _Part(msgspec.Struct, array_like=True, forbid_unknown_fields=True, frozen=True):
    version: int
    checksum: int  # Of the whole report, so it also tells which parts belong together.
    index: int
    count: int
    data: bytes


_PART = msgspec.msgpack.Decoder(_Part)
_REPORT = msgspec.msgpack.Decoder(Report)

SNAPSHOT_REQUEST = msgspec.msgpack.encode([_VERSION])


def split_report(report: Report, max_payload: int) -> list[bytes]:
    whole = msgspec.msgpack.encode(report)
    checksum, size = xxh3_64_intdigest(whole), max(max_payload - _HEADER_BYTES, 1)
    starts = range(0, len(whole), size)
    return [
        msgspec.msgpack.encode(_Part(_VERSION, checksum, index, len(starts), whole[at : at + size]))
        for index, at in enumerate(starts)
    ]


class ReportJoiner:
    """Puts parts together again, in whatever order and however often they come."""

    def __init__(self) -> None:
        self._unfinished: dict[tuple[int, int], dict[int, bytes]] = {}

    def add(self, message: bytes) -> Report | None:
        """The report that this message completes, if any.

        Raises:
            ValueError: The message is damaged, or of another version.
        """
        part = _PART.decode(message)
        if part.version != _VERSION:
            raise ValueError(f"its format is version {part.version}, and ours is {_VERSION}")
        if not 0 <= part.index < part.count:
            raise ValueError(f"it is part {part.index} of {part.count}")
        key = part.checksum, part.count
        pieces = self._unfinished.pop(key, {})
        pieces[part.index] = part.data
        if len(pieces) < part.count:
            self._unfinished[key] = pieces
            if len(self._unfinished) > _MAX_UNFINISHED:
                del self._unfinished[next(iter(self._unfinished))]  # The one longest untouched.
            return None
        whole = b"".join(pieces[index] for index in range(part.count))
        if xxh3_64_intdigest(whole) != part.checksum:
            raise ValueError("its checksum is wrong")
        return _REPORT.decode(whole)
