import enum

class Operation(enum.IntEnum):
    ALL_REDUCE = 0
    BROADCAST = 1
    REDUCE = 2
    ALL_GATHER = 3
    REDUCE_SCATTER = 4
    ALL_TO_ALL = 5
    GATHER = 6
    SCATTER = 7
    SEND = 8
    RECV = 9
    SEND_RECV = 10
    BARRIER = 11

class Defect(enum.IntEnum):
    DROPS_TAIL_ALONE = 0
    LEAKS_IF_SUSPENDED = 1
    CRASHES_WITHOUT_COLOR = 2
