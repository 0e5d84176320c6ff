"""The messages of a meeting over TCP.

    guest   the opening, and a challenge
    leader  a challenge
    guest   its proof of the secret
    leader  its proof of the secret
    guest   its hello, and its entry
    leader  the outcome, once all ranks have come

The guest proves first, so a client without the secret gets nothing to test guesses against. A
meeting without a secret proves the empty one. In place of any message the leader may send a
refusal, which runs until the connection closes. The opening and the refusal are the same in every
version of the protocol, so that each version can name another.
"""

import struct

from . import PROTOCOL

GREETING = b"ncclink1\0\0\0\0"
OPENING = struct.Struct("!12sI")  # the greeting, and the protocol's version
OWN_OPENING = OPENING.pack(GREETING, PROTOCOL)
HEADER = struct.Struct("!4sQ")  # before every other message: the tag, and its length
TAG = b"meet"
REFUSED = b"refused:[ncclink] "
LONGEST_REFUSAL = 4096


def framed(message: bytes) -> bytes:
    return HEADER.pack(TAG, len(message)) + message


def refusal(problem: str) -> bytes:
    return REFUSED + problem.encode()
