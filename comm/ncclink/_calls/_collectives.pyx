"""From arrays to a `Call`: the rules for sizes, results, overlap and reductions."""

from .._arrays._kind cimport Array, ArrayKind, pack_tuple
from .._arrays._reading cimport INPUT, OUTPUT, OUTPUT_BELOW_AUTOGRAD, SHAPE_ONLY, Use, read_array
from .._bindings._call cimport (
    COMPLEX,
    EACH,
    NUMBER,
    OF_OUTPUT,
    ONE,
    OP_BROADCAST,
    OP_SEND,
    TAGGED,
    UNLABELLED,
    Call,
    DType,
    Failure,
    Row,
    collectives,
    dtypes,
    fit_reduction,
    has_root,
    ncclAvg,
    ncclFloat8e4m3,
    ncclSum,
    reads_input,
    result_grows,
    result_shrinks,
    rows_in,
    with_pairs,
    writes_output,
)
from ._claims cimport check_overlap
from ._group cimport open_groups
from ._launch cimport check_float8_reduction, check_peer, launch, launch_premultiplied, read_rank
from ._sizes cimport read_sizes, require_rows
from ._streams cimport choose_stream, keep_in_order, wait_for_allocation
from ._tuning cimport Tuning

from .._base._arguments import show
from .._bindings._tables import REDUCTIONS, not_a_reduction
from ._premultiplied import PremulSum

cdef dict REDUCTION_CODES = {name: code for code, name in enumerate(REDUCTIONS)}
cdef object SUM_NAME = "sum"


cdef object collective(
    Handle handle, Tuning tuning, str caller, Operation operation, x, out, op, root, tuple lists,
    stream, bint below_autograd,
):
    """`op` is None where the collective has none, and `root` is 0. `lists` is None, or the sizes of
    the input's parts and of the output's.

    A torch backend works `below_autograd`, which then learns nothing of what is written.
    """
    cdef Use output = OUTPUT_BELOW_AUTOGRAD if below_autograd else OUTPUT
    cdef Call call
    cdef Array source, target
    cdef ArrayKind source_kind = None, target_kind = None
    cdef size_t ranks = handle.size
    cdef const Row* row = &collectives[<int>operation]
    cdef bint cuts = result_shrinks(row)
    cdef bytes sizes = None  # no-cython-lint: it keeps the memory of `call.sizes`
    cdef tuple row_shape = None
    call.operation, call.sizes, call.label = operation, NULL, UNLABELLED
    call.root = read_rank(caller, "root", root, handle.size) if has_root(row) else 0
    cdef bint sends = reads_input(row, call.root == handle.rank)
    cdef bint receives = writes_output(row, call.root == handle.rank)
    cdef bint in_place = (out is None or out is x) and row.input == ONE and row.output == ONE
    cdef bint allocates = out is None and receives and not in_place
    cdef Use use = output if in_place else INPUT if sends else SHAPE_ONLY

    # Arrays that only the root writes are checked everywhere, so that all ranks raise together.
    if x is not None or sends or out is None:
        source_kind = read_array(caller, "x", x, use, handle.device, &source)
        if lists is not None:
            sizes, row_shape = read_uneven(handle, caller, &call, lists, x, source_kind, &source, 0)
        elif row.input == EACH:
            check_divisible(caller, x, source_kind, ranks)
    if in_place:
        out, target = x, source
    else:
        if allocates and lists is None:
            out = allocate(caller, x, source_kind, even_shape(source_kind.shape(x), row, ranks))
        elif allocates:
            rows = rows_in(row, call.sizes, OF_OUTPUT, handle.size, handle.rank)
            out = allocate(caller, x, source_kind, (rows, *row_shape))
        if out is not None:
            target_kind = read_array(caller, "out", out, output, handle.device, &target)
            if source_kind is None:
                source = target
                source.size *= ranks if cuts else 1
                source.shape = 0
                if lists is not None:
                    sizes, row_shape = read_uneven(
                        handle, caller, &call, lists, out, target_kind, &target, 1
                    )
            check_match(handle, caller, &call, &source, &target)

    call.send = source.data if sends else target.data
    call.recv = target.data if receives else source.data
    call.type = source.dtype.nccl_type
    if lists is None:
        call.count = source.size * source.dtype.parts
        if row.input == EACH:
            call.count //= ranks
    if sends and receives and not in_place:
        check_overlap(caller, &call, handle.size, handle.rank)
    call.op = ncclSum
    factor = None
    if row.reduces:
        if op is not SUM_NAME and type(op) is PremulSum:
            factor = op._factor_for(caller, real_name(source.dtype), handle.device)
            op = SUM_NAME
            if factor.array is not None and receives:
                if 0 <= factor.place - <size_t>target.data < target.size * target.dtype.itemsize:
                    raise ValueError(f"{caller}: the scalar lies in the result; pass a copy of it")
        read_reduction(handle, caller, op, source.dtype, &call)

    call.shape = with_pairs(source.shape if lists is None else pack_tuple(row_shape), source.dtype)
    call.tuning = NULL
    if tuning is not None:
        tuning.apply(caller, &call)
    if not (sends or in_place):
        source_kind = None
    if not receives:
        target_kind = None
    cdef bint hold = choose_stream(
        handle, caller, &call, stream, x, source_kind, &source, out, target_kind, &target,
        below_autograd,
    )
    if factor is not None and stream is None:
        for other in factor.streams():
            keep_in_order(handle, caller, &call, other)
    if allocates and stream is not None:
        wait_for_allocation(handle, call.stream, out, target_kind, &target)
    elif receives and not (allocates or below_autograd):
        if not (operation == OP_BROADCAST and sends and call.send == call.recv):
            (source_kind if in_place else target_kind).note_written(out)
    x_owner = owner_of(x, source_kind, &source, hold)
    out_owner = x_owner if in_place else owner_of(out, target_kind, &target, hold)
    if factor is None:
        launch(handle, caller, &call, x_owner, out_owner, hold)
    else:
        launch_premultiplied(handle, caller, &call, x_owner, out_owner, hold, factor)
    return out if receives else None


cdef object owner_of(x, ArrayKind kind, Array* array, bint hold):
    if kind is None or not (hold or open_groups or array.read_only):
        return x
    return kind.keeper(x, open_groups > 0)


cdef int transfer(
    Handle handle, str caller, Operation operation, x, peer, stream, bint below_autograd, int tag=0
) except -1:
    """Only a torch backend, which works `below_autograd`, has tags."""
    cdef Call call
    cdef Array array
    cdef bint sends = operation == OP_SEND
    cdef Use use = INPUT if sends else OUTPUT_BELOW_AUTOGRAD if below_autograd else OUTPUT
    cdef ArrayKind kind = read_array(caller, "x" if sends else "out", x, use, handle.device, &array)
    call.root = read_rank(caller, "peer", peer, handle.size)
    check_peer(handle, caller, call.root)
    call.operation, call.op, call.type = operation, ncclSum, array.dtype.nccl_type
    call.send = call.recv = array.data
    call.sizes, call.tuning, call.shape = NULL, NULL, with_pairs(array.shape, array.dtype)
    call.label = TAGGED if below_autograd else UNLABELLED
    call.details[0] = call.details[1] = tag
    call.count = array.size * array.dtype.parts
    cdef bint hold = choose_stream(
        handle, caller, &call, stream, x, kind, &array, None, None, NULL, below_autograd
    )
    if use == OUTPUT:
        kind.note_written(x)
    return launch(handle, caller, &call, owner_of(x, kind, &array, hold), None, hold)


cdef int check_divisible(str caller, x, ArrayKind kind, size_t ranks) except -1:
    shape = kind.shape_of(x)
    if not shape or shape[0] % ranks:
        raise ValueError(
            f"{caller}: x has shape {shape}, which cannot be cut into {ranks} parts along axis 0; "
            f"pass an array whose axis 0 is a multiple of {ranks}"
        )
    return 0


cdef tuple read_uneven(
    Handle handle, str caller, Call* call, tuple lists, x, ArrayKind kind, Array* array, bint is_out
):
    """Sets the call's sizes and count. Returns the sizes' memory, and the shape of a row."""
    cdef tuple shape = tuple(kind.shape(x))
    if not shape:
        name = "out" if is_out else "x"
        raise ValueError(f"{caller}: {name} has no axis to cut or join; give it one")
    cdef size_t elements = 1
    for length in shape[1:]:
        elements *= <size_t>length
    call.count = elements * array.dtype.parts
    row_bytes = elements * array.dtype.itemsize
    sizes = read_sizes(caller, call, lists, handle.size, handle.rank, row_bytes)
    require_rows(call, is_out, shape[0], handle.size, handle.rank)
    return sizes, shape[1:]


cdef object even_shape(shape, const Row* row, size_t ranks):
    if result_grows(row):
        return (shape[0] * ranks, *shape[1:]) if shape else (ranks,)
    return (shape[0] // ranks, *shape[1:]) if result_shrinks(row) else shape


cdef object allocate(str caller, x, ArrayKind kind, shape):
    out = kind.empty(x, shape)
    if out is None:
        raise TypeError(
            f"{caller}: x is {show(x)}, whose library offers no way to allocate the result; pass "
            f"out= of shape {shape}"
        )
    return out


cdef int check_match(Handle handle, str caller, Call* call, Array* source, Array* target) except -1:
    if target.dtype != source.dtype:
        raise TypeError(
            f"{caller}: out has the type {target.dtype.name.decode()}, but x has "
            f"{source.dtype.name.decode()}; pass arrays of one type"
        )
    cdef const Row* row = &collectives[<int>call.operation]
    cdef size_t size = source.size, ranks = handle.size, expected
    if call.sizes == NULL:
        expected = size * ranks if result_grows(row) else size
        expected //= ranks if result_shrinks(row) else 1
    else:
        expected = rows_in(row, call.sizes, OF_OUTPUT, ranks, handle.rank)
        expected *= call.count // source.dtype.parts
    if target.size != expected:
        reason = "the sizes need another number"
        if call.sizes == NULL:
            reason = f"x has {size} and there are {ranks} ranks"
        raise ValueError(
            f"{caller}: out has {target.size} elements, but {reason}; pass an out of size "
            f"{expected}"
        )
    return 0


cdef int read_reduction(
    Handle handle, str caller, op, const DType* dtype, Call* call
) except -1:
    cdef Failure failure
    if op is not SUM_NAME:
        code = REDUCTION_CODES.get(op) if isinstance(op, str) else None
        if code is None:
            raise not_a_reduction(caller, op)
        call.op = code
    if dtype.family != NUMBER or call.op == ncclAvg:
        if fit_reduction(collectives[<int>call.operation].name, dtype, &call.op, &failure):
            raise ValueError(failure.text.decode())
    return check_float8_reduction(handle, caller, call) if call.type >= ncclFloat8e4m3 else 0


cdef str real_name(const DType* dtype):
    """A real factor scales both parts of a complex number."""
    return (dtypes[dtype.nccl_type].name if dtype.family == COMPLEX else dtype.name).decode()
