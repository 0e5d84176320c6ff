"""How the ranks of a new communicator learn its id, and each other's cards."""

from collections.abc import Callable

from .._base._waiting import Deadline

PROTOCOL = 2
CARD_BYTES = 34  # a card says where its rank can be asked about a stall

# Takes this rank's card. Returns the id, followed by every rank's card in order.
Meeting = Callable[[Deadline, bytes], bytes]
