"""What a later request to Responses may refer to by its id."""

import collections
import threading

_ENTRY_BYTES = 256  # for its id and its place in the table


class ResponseStore:
    """Bytes by id, in RAM. Past `most_bytes`, the longest unused are dropped. Any thread may use it."""

    def __init__(self, most_bytes: int) -> None:
        self._values: collections.OrderedDict[str, bytes] = collections.OrderedDict()
        self._free, self._lock = most_bytes, threading.Lock()

    def add(self, new_id: str, value: bytes) -> None:
        with self._lock:
            self._values[new_id] = value
            self._free -= len(value) + _ENTRY_BYTES
            while self._free < 0:
                self._free += len(self._values.popitem(last=False)[1]) + _ENTRY_BYTES

    def get(self, wanted_id: str) -> bytes | None:
        with self._lock:
            if wanted_id in self._values:
                self._values.move_to_end(wanted_id)
            return self._values.get(wanted_id)
