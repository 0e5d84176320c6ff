"""How the ranks of a new communicator find each other, compare their setups, and learn its id."""

PROTOCOL = 3
CARD_BYTES = 34  # a card says where its rank can be asked about a stall
