import gc
import weakref

import pytest

import ncclink
from tests.ops.cases import torch_world
from tests.support.processes import HOST, on_ranks, python
from tests.support.usage import assert_no_leak


@on_ranks(2, (HOST,))
def test_unbox_returns_the_very_object_that_was_boxed(comm):
    import torch
    import torch.distributed as dist

    from ncclink import ops

    with torch_world() as world:
        ours = ncclink.torch.as_process_group(comm)
        works = [dist.all_reduce(torch.ones(2), group=g, async_op=True) for g in (world, ours)]
        for obj in (comm, ncclink.borrow(comm), world, ours, *works):
            assert isinstance(boxed := ops.box(obj), str) and ops.unbox(boxed) is obj
        for obj in (world, ours, *works):
            assert ops.unbox(obj.boxed()) is obj
        assert all(work.wait() for work in works)
        for call in (lambda: ops.box("tp"), lambda: ops.box(None), lambda: ops.unbox(world)):
            with pytest.raises(TypeError):
                call()


@on_ranks(1, (HOST,))
def test_a_box_holds_a_work_until_it_is_unboxed_and_never_holds_a_group(comm):
    import torch
    import torch.distributed as dist

    from ncclink import ops

    with torch_world():
        work = dist.all_reduce(torch.ones(2), async_op=True)
        boxed, alive = ops.box(work), weakref.ref(work)
        del work
        assert alive() is not None
        ops.unbox(boxed).wait()
        assert alive() is None
        with pytest.raises(ncclink.Error, match="unboxed already"):
            ops.unbox(boxed)

        for make, end in [
            (dist.new_group, dist.destroy_process_group),
            (lambda: comm.split(0), ncclink.Communicator.close),
        ]:
            group = make()
            ops.register(group, "tp")
            ops.all_reduce(torch.ones(2, requires_grad=True), group).sum().backward()
            end(group)
            for call in (
                ops.box,
                ops.barrier,
                lambda _: ops.unbox("tp"),
                lambda _: ops.barrier("tp"),
            ):
                with pytest.raises(ncclink.ClosedError):
                    call(group)
            alive = weakref.ref(group)
            del group
            gc.collect()
            assert alive() is None
            with pytest.raises(ncclink.Error, match="no open group has the name 'tp'"):
                ops.unbox("tp")


@on_ranks(1, (HOST,))
def test_a_name_belongs_to_one_open_group(comm):
    import torch

    from ncclink import ops

    automatic = ops.box(comm)
    assert ops.register(comm, "tp") == ops.register(comm, "tp") == ops.box(comm) == "tp"
    assert ops.unbox(automatic) is comm  # a graph traced earlier goes on working
    view = ncclink.borrow(comm)
    with pytest.raises(ValueError, match="'tp' belongs to another group, which is still open"):
        ops.register(view, "tp")
    ops.register(view, "view")
    view.close()
    with pytest.raises(ncclink.ClosedError):
        ops.all_reduce(torch.ones(1), view)
    ops.register(comm, "view")
    assert ops.all_reduce(torch.ones(1), "view").item() == 1
    with pytest.raises(ncclink.ClosedError):
        ops.all_reduce(torch.ones(1), view)
    for kind, name in [(TypeError, None), (ValueError, ""), (ValueError, "a\0b")]:
        with pytest.raises(kind, match="register: name"):
            ops.register(comm, name)


def test_groups_that_live_until_exit_end_silently():
    program = """
        import ncclink
        group = ncclink.torch.as_process_group(comm := ncclink.init())
        ncclink.ops.register(comm, "a"), ncclink.ops.register(group, "b")
        comm.close()
    """
    assert python(program, env={"NCCLINK_LIBRARY": "host"}).stderr == ""


@on_ranks(1, (HOST,))
def test_calls_failures_and_closed_groups_leave_nothing_behind(comm):
    import torch

    from ncclink import ops

    x, names = torch.ones(64, 64).t(), (f"group {i}" for i in range(10**6))

    def work():
        with comm.split(0) as group:
            ops.register(group, next(names))
            ops.reduce_scatter(ops.all_gather(x, group, 1), group, 1)
        for _ in range(10):
            ops.sendrecv(x, world, 0, 0)
            with pytest.raises(ValueError):
                ops.reduce(x + 0, comm, 5)

    with torch_world() as world:
        assert_no_leak(work, 300, 300)
