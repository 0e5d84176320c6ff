"""How the ranks of a new communicator learn its id."""
