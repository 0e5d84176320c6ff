"""The secret of a meeting: reading it, and proving it without sending it."""

import hmac
import os
import re

VARIABLE = "NCCLINK_SECRET"
CHALLENGE_BYTES = PROOF_BYTES = 32
# Each side signs its own role, so that neither can pass the other's proof off as its own.
GUEST, LEADER = b"guest", b"leader"
_WRAPPING = r"[\s\ufeff\"'`\u2018\u2019\u201c\u201d]*"


def unwrapped(pasted: str) -> str:
    """Without the spaces, quotes and line ends that files, shells and chats put around a text."""
    return re.sub(rf"\A{_WRAPPING}|{_WRAPPING}\Z", "", pasted)


def read_secret(caller: str, given: object = None) -> bytes:
    """`given`, or else the variable. It is empty if there is neither. No message shows it."""
    name = VARIABLE if given is None else "secret"
    text = os.environ.get(VARIABLE) if given is None else given
    if text is None:
        return b""
    if not isinstance(text, str):
        raise TypeError(f"{caller}: secret must be a str, not {type(text).__name__}")
    if not (secret := unwrapped(text)):
        raise ValueError(
            f"{caller}: {name} is empty, which would let anyone join; give every rank the same "
            "random text, or leave it unset"
        )
    return secret.encode(errors="surrogatepass")


def proof(secret: bytes, role: bytes, challenges: bytes) -> bytes:
    """`challenges` holds fresh random bytes from both sides, so a proof serves only once."""
    return hmac.digest(secret, role + challenges, "sha256")
