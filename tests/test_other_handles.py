"""The real raft-dask and nvmath. `.ci/recipes` installs them and runs this."""

from importlib.metadata import distributions
from importlib.util import find_spec

import pytest

import ncclink
from tests import doubles
from tests.support import LOOPBACK
from tests.support.processes import TIMEOUT


def needs(package):
    return pytest.mark.skipif(not find_spec(package), reason=f"needs {package}; run .ci/recipes")


def share_with_raft():
    import numpy as np
    from raft_dask.common.nccl import nccl

    with ncclink.init() as ours:
        uid = ours.broadcast(np.frombuffer(ncclink.unique_id(), np.uint8).copy(), root=0)
        theirs = nccl()
        with pytest.raises(ncclink.ClosedError, match="its init has not succeeded"):
            ncclink.borrow(theirs)
        theirs.init(ours.size, uid.tobytes(), ours.rank)
    comm = ncclink.borrow(theirs)
    assert (comm.rank, comm.size) == (theirs.user_rank(), 2)
    assert comm.all_reduce(np.array([comm.rank + 1])).tolist() == [3]
    theirs.destroy()
    for use in (comm.barrier, lambda: ncclink.borrow(theirs)):
        with pytest.raises(ncclink.ClosedError):
            use()


@needs("raft_dask")
def test_raft_lends_the_handle_behind_its_pointer_for_as_long_as_it_has_one():
    ncclink.testing.run(share_with_raft, 2, TIMEOUT, host=True, env=LOOPBACK)


def lend_to_nvmath():
    import numpy as np
    import nvmath.distributed

    class Group(nvmath.distributed.ProcessGroup):
        """What nvmath uses to set itself up, which is usually MPI or torch."""

        rank = property(lambda _: comm.rank)
        nranks = property(lambda _: comm.size)
        broadcast_buffer = allreduce_object = None

        def allreduce_buffer(self, array, *, op):
            comm.all_reduce(array, op=op.name.lower())

    with ncclink.init() as comm:
        lent = ncclink.nccl4py.as_communicator(comm)
        nvmath.distributed.initialize(comm.device, Group(), ["nccl"], nccl_comm=lent)
        context = nvmath.distributed.get_context()
        assert context.nccl_comm.ptr == comm.unsafe_get_ptr() and not context.owns_nccl_comm
        nvmath.distributed.finalize()
        assert lent.is_valid
        assert comm.all_reduce(np.ones(1)).tolist() == [2]


@needs("nvmath")
@pytest.mark.skipif(
    not any(each.version.startswith("1.0.") for each in distributions(name="cuda-core")),
    reason="needs cuda-core 1.0, as a later one wants more of the driver; run .ci/recipes",
)
def test_nvmath_starts_on_a_lent_communicator_and_leaves_it_open():
    environment = LOOPBACK | doubles.cuda_environment()
    ncclink.testing.run(lend_to_nvmath, 2, TIMEOUT, host=True, env=environment)
