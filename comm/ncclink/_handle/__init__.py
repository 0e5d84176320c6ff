"""One `ncclComm_t`, its state, and the work that it has put on streams."""
