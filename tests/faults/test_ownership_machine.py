from tests.support.processes import on_unkind


@on_unkind()
def test_each_handle_is_freed_at_most_once_and_never_used_afterwards():
    from tests.faults import ownership_machine

    ownership_machine.run()
