"""Fails the first NCCL call of a program that uses them all, then the second, and so on."""

import contextlib
import gc
import itertools
import warnings

import pytest

import ncclink
from tests.support.processes import on_unkind
from tests.support.timing import in_thread


def program(nccl, comms, blocking):
    def kept(comm):
        comms.append(comm)
        return comm

    config, x, out = ncclink.Config(blocking=blocking), nccl.cuda.array(4), nccl.cuda.array(8)
    comm = kept(nccl.create(blocking=blocking))
    other = kept(comm.split(0))
    for call in (
        comm.all_reduce,
        lambda x: comm.broadcast(x, root=0),
        lambda x: comm.reduce(x, root=0),
    ):
        call(x)
    comm.all_gather(x, out), comm.reduce_scatter(out, x), comm.all_to_all(out, nccl.cuda.array(8))
    comm.gather(x, out, root=0), comm.scatter(out, x, root=0)
    with ncclink.group():
        comm.send(x, 1), other.recv(nccl.cuda.array(), 1)
        comm.all_reduce(out, op=ncclink.premul_sum(2))
    comm.barrier()
    memory = ncclink.empty(4)
    with comm.register_window(memory), comm.register(x):
        other.register(out)
    comm.suspend(), comm.memory_stats(), comm.resume()
    comm.grow_id()
    kept(comm.grow(3))
    kept(ncclink.Communicator.join(3, 2, ncclink.unique_id(), config=config))
    comms.extend(ncclink.Communicator.create_all(config=config))
    kept(comm.shrink([1])).revoke()
    for each in comms:
        each.close()


@pytest.mark.parametrize("blocking", [True, False])
@on_unkind()
def test_after_any_one_failure_no_group_is_open_no_lock_is_held_and_no_handle_leaks(nccl, blocking):
    warnings.simplefilter("error", ResourceWarning)
    failed_in = set()
    for number in itertools.count(1):
        comms = []
        nccl.clear()
        nccl.fail_call_number(number)
        try:
            program(nccl, comms, blocking)
        except ncclink.NcclError as error:
            failed_in.add(str(error).rpartition("injected failure in ")[2])
        if nccl.fail_call_number(0):
            break
        assert nccl.library.unkind_open_groups() == 0, number
        for comm in comms:  # a held lock would make this time out
            with contextlib.suppress(ncclink.Error):
                in_thread(comm.synchronize, 2).result(10)
            comm.abort()
        gc.collect()
        assert nccl.library.unkind_live_handles() == 0, (number, nccl.names())
    made = set(nccl.names()) - {"launch", "GroupStart", "Abort", "MemFree"}
    assert made <= failed_in and len(made) > 25
