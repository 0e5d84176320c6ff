"""`init` and `borrow`: a communicator over a launcher's ranks, or on another library's handle."""

from ._base import _adapters
from ._base._arguments import device_index, is_torch_non_member, show
from ._base._waiting import Timeout
from ._bindings import _devices, _nccl
from ._communicator import Communicator, open_handle, tuning_of, wrap
from ._lifecycle import _opening
from ._rendezvous._launchers import read_launcher
from ._rendezvous._master import at_master, torch_world
from ._rendezvous._outcome import Meeting, conclude
from ._rendezvous._secrets import read_secret
from ._rendezvous._store import StoreMeeting


def init(
    *, store: object = None, config: object = None, device: object = None, timeout: Timeout = None
) -> Communicator:
    """Joins the ranks of torchrun, mpirun or srun, or else those of torch's default group.

    With neither, there is one rank. `device` defaults to the local rank's GPU, and becomes the
    current device. Several ranks need a `store`, torch's group, or MASTER_ADDR and MASTER_PORT.
    If NCCLINK_SECRET is set, only ranks that have the same one can join.

    You can call it any number of times. The ranks meet in torch's store if `torch.distributed` has
    the same ranks. If only some have initialised that, pass `store`. A process is turned away if it
    has another job's id, or if only one of it and rank 0 has an id. It reads these variables, and
    if one launcher runs inside another, the earlier in this list counts:

    - torchrun: RANK, WORLD_SIZE, LOCAL_RANK and TORCHELASTIC_RUN_ID
    - Open MPI: OMPI_COMM_WORLD_RANK, OMPI_COMM_WORLD_SIZE, OMPI_COMM_WORLD_LOCAL_RANK and
      PMIX_NAMESPACE
    - MVAPICH: MV2_COMM_WORLD_RANK, MV2_COMM_WORLD_SIZE and MV2_COMM_WORLD_LOCAL_RANK
    - MPICH and Intel MPI: PMI_RANK, PMI_SIZE and MPI_LOCALRANKID
    - srun: SLURM_PROCID, SLURM_STEP_NUM_TASKS or else SLURM_NTASKS, SLURM_LOCALID, SLURM_JOB_ID and
      SLURM_STEP_ID

    Spaces and quotes around the secret are ignored. Where the ranks would meet in a store, a secret
    makes them meet at a free port on the interface that NCCL uses.
    """
    world = torch_world()
    torchs_store, *in_torch = _adapters.hooks_for(world).group_members(world) or (None, 1, 0)
    size, rank, local_rank = read_launcher() or (in_torch[0], in_torch[1], None)
    meeting: Meeting
    if store is not None:
        meeting = StoreMeeting("init", store, size, rank, "init", read_secret("init"))
    elif size == 1:
        meeting = lambda _deadline, entry: conclude([entry])  # noqa: E731
    elif [size, rank] == in_torch:
        meeting = StoreMeeting("init", torchs_store, size, rank, "init", read_secret("init"))
    else:
        meeting = at_master(size, rank, read_secret("init"))
    if device is None:
        device = _device_for(local_rank, size)
    handle = _opening.create("init", size, rank, meeting, config, device, timeout)
    if handle.gpu is not None:
        handle.gpu.make_current()
    return wrap(handle, True)


def _device_for(local_rank: int | None, size: int) -> int | None:
    count = _devices.gpu_count()
    if count <= 1:
        return 0
    if local_rank is not None:
        return local_rank % count if _nccl.is_host() else local_rank
    if size > 1:
        raise ValueError(
            f"init: {count} GPUs are visible, and the launcher gave no local rank; pass device=, "
            "or set LOCAL_RANK"
        )
    return None


def borrow(obj: object, *, device: object = None) -> Communicator:
    """Shares the handle of a torch group, or of a CuPy, nccl4py, vLLM or raft-dask communicator.

    `obj` stays its owner, and is kept alive. If a torch group has no communicator yet, torch
    creates it now, so all the group's ranks must make this call. `device` chooses among a torch
    group's handles, and is otherwise only checked.

    A torch group has no communicator before its first collective if it was made with `lazy_init`,
    or without `device_id=` before torch 2.15. If such a group has `blocking=False`, Ctrl-C cannot
    end the last part of the wait. The result has the group's timeout. A group that torch may
    reconfigure cannot be borrowed, nor can torch 2.14's "nccl2" and "nccl-lazy". From torch 2.15,
    "nccl" is "nccl2", which binds a group to `device_id=`, or else to the local rank's GPU. To
    suspend a torch group, its ranks first meet in its store, so a timeout leaves it as it was.

    Do not call `__init__` again on a borrowed CuPy communicator. If closing the result drops the
    last reference to it, CuPy destroys the handle, and waits for the peers, even in a forked child.
    """
    index = device_index("borrow", device)
    loan: _adapters.Loan | None
    if isinstance(obj, Communicator):
        loan = _adapters.Loan(open_handle(obj, "borrow").pointer, tuning=tuning_of(obj))
    elif is_torch_non_member(obj):
        raise ValueError(
            "borrow: this rank is not a member of the torch group, so it has no handle; call "
            "borrow, or Communicator.from_process_group, on the group's own ranks only"
        )
    else:
        loan = _adapters.hooks_for(obj).lend_handle(obj, index)
    if loan is None:
        raise TypeError(
            "borrow: obj must be a torch ProcessGroup, or a CuPy, nccl4py, vLLM or raft-dask "
            f"communicator, not {show(obj)}; torch's default group is "
            "torch.distributed.group.WORLD, a mesh's is mesh.get_group(dim), and an address goes "
            "to Communicator.from_ptr"
        )
    return wrap(_opening.adopt("borrow", loan, index), False, obj, loan.tuning)
