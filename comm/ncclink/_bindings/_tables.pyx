"""The tables of `comm/shared`, for Python: collectives, reductions, types and NCCL's defects."""

from ._call cimport (
    EACH,
    FROM_ROOT,
    NONE,
    OPERATIONS,
    REDUCTION_CURE,
    TO_ROOT,
    TWO_PEERS,
    Row,
    collectives,
    dtypes,
    ncclNumOps,
    ncclNumTypes,
    rank_argument,
    reductions,
    takes_dim,
)

from typing import Final, Literal, NamedTuple, TypeAlias

from .._base._arguments import show
from . import _nccl


cdef extern from "defects.h":
    cpdef enum Defect:
        DROPS_TAIL_ALONE, LEAKS_IF_SUSPENDED, CRASHES_WITHOUT_COLOR
    bint release_has "has_defect"(int version, Defect defect)


class Collective(NamedTuple):
    code: int
    name: str
    has_input: bool
    has_output: bool
    cuts: bool  # its input has a block for each rank
    joins: bool  # and so has its output
    root: Literal["sends", "receives"] | None
    ranks: tuple[str, ...]  # the names of the arguments that are ranks
    takes_dim: bool
    reduces: bool
    transpose: str


cdef object describe(int code):
    cdef const Row* row = &collectives[code]
    ranks = () if rank_argument(row) == NULL else (rank_argument(row).decode(),)
    return Collective(
        code, row.name.decode(), row.input != NONE, row.output != NONE, row.input == EACH,
        row.output == EACH, {FROM_ROOT: "sends", TO_ROOT: "receives"}.get(row.flow),
        ranks + ("src",) * (row.flow == TWO_PEERS), takes_dim(row), row.reduces,
        collectives[<int>row.transpose].name.decode(),
    )


BY_CODE: Final[list[Collective]] = [describe(code) for code in range(OPERATIONS)]
COLLECTIVES: Final[dict[str, Collective]] = {each.name: each for each in BY_CODE}
TYPE_NAMES: Final[list[str]] = [dtypes[code].name.decode() for code in range(ncclNumTypes)]
TYPE_SIZES: Final[list[int]] = [dtypes[code].itemsize for code in range(ncclNumTypes)]
REDUCTIONS: Final[list[str]] = [reductions[code].decode() for code in range(ncclNumOps)]
Reduction: TypeAlias = Literal["sum", "prod", "max", "min", "avg"]  # the same, for type checkers


def not_a_reduction(caller: str, op: object) -> Exception:
    kind = ValueError if isinstance(op, str) else TypeError
    return kind(f"{caller}: op={show(op)} is not a reduction; {REDUCTION_CURE.decode()}")


def has_defect(Defect defect) -> bool:
    return release_has(_nccl.version(), defect)
