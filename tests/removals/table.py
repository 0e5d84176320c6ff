"""Each wait and each hold, how to remove it, and the tests of which one must then fail."""

import re
from typing import NamedTuple

from tests.doubles import ROOT

SOURCE = ROOT / "comm"
# A line that matches this must have a row, or be listed in `NOT_FOR_STREAMS`.
SUSPECTS = re.compile(
    r"^(?!\s*(c?p?def |#|\"\"\"|from ))[^#]*\b(wait_event|wait_stream|record_(torch_)?stream|order"
    r"|(channel|self|work|local)\.wait|channel\.(follow|lead)|(follow|lead)_partner|keep_in_order"
    r"|wait_for_allocation|pin|work\.hold|hold_until_done|synchronize(_stream)?)\("
)
NOT_FOR_STREAMS = {
    "ncclink/_cli/": "programs that use the library, and check their own results",
    "ncclink/_lifecycle/_owners.py": "it only puts a deadline on a wait that NCCL makes anyway",
    "ncclink/nccl4py/__init__.py": "a docstring",
    "ncclink/torch/_compat/compiler.py": "it pins nodes of a graph, and no memory",
    "ncclink/ops/_pending.py": "it only leads to the `wait` of `_async_kernels.py`",
}


class Removal(NamedTuple):
    file: str
    text: str
    tests: str  # for pytest's -k
    without: str = "0"
    occurrence: int = 0

    def place(self, source):
        """Where the text starts."""
        return [found.start() for found in re.finditer(re.escape(self.text), source)][
            self.occurrence
        ]

    def line(self):
        source = (SOURCE / self.file).read_text()
        return source.count("\n", 0, self.place(source)) + 1


VIEW, DROPPED, FOREIGN = "call_on_a_view", "may_be_dropped_after", "view_or_a_foreign_stream"
FORMS, ASYNC = "every_form_arrives", "awaited_on_another_stream"
BACKEND, OVERLAP = "keep_the_order_on_our_communicator", "async_op_overlaps"
_TABLE = {
    "_bindings/_cuda.pyx": [
        ("driver.wait_event(<void*>then, event, 0)", VIEW),
        ("driver.wait_event(<void*>then, self.event, 0)", BACKEND),
        ("driver.synchronize()", "only_after_its_last_use"),
    ],
    "_bindings/_segments.pyx": [("    synchronize()", "pauses_and_allocates", "    pass")],
    "_arrays/_allocation.pyx": [("gpu.synchronize()", "only_after_its_last_use")],
    "_arrays/_dlpack.pyx": [
        ("self.record_torch_stream(self.member(x), self.current)", DROPPED),
        ("self.record_stream(x, recordable)", DROPPED),
        ("return FOREIGN", FOREIGN, "return GUARDED"),
        ("return TO_HOLD\n", FOREIGN, "return GUARDED\n"),
        ("return TO_HOLD *", FOREIGN, "return GUARDED *"),
        ("return 1\n", "protects_a_tensor_even_while", "return 0\n"),
        ("return 1\n", FOREIGN, "return 0\n", 1),
        ("storage = x.untyped_storage()", "another_stream_still_needs", "storage = x"),
        ("self.capsule_of(x, LEGACY_STREAM)", "only_dlpack"),
        ("return self.export(x)", "test_a_jax_array_is_read_once_it_is_computed", "return x"),
    ],
    "_arrays/_kind.pyx": [("return 1  #", "chosen_stream_has_read_it", "return 0  #")],
    "_arrays/_ndarrays.pyx": [
        ("return TO_HOLD if", "any_allocator", "return GUARDED if"),
        ("else FOREIGN", FOREIGN, "else GUARDED"),
        ("return TO_HOLD\n", "any_allocator", "return GUARDED\n"),
        ("return TO_HOLD\n", DROPPED, "return GUARDED\n", 1),
    ],
    "_arrays/_views.pyx": [("[own, partner] if", "weights_and_scalars", "[own] if")],
    "_handle/_issued_work.pyx": [
        ("self.pin(x, out)", "captured_with_a_named_stream"),
        ("self.pin(anything, None)", "kept_until_abort"),
        ("self.held.append(held_for(x))", DROPPED),
        ("self.held.append(held_for(out))", DROPPED),
        ("stream, self.held, self.keepers", "their_user_has_dropped", "stream, None, self.keepers"),
        ("stream, self.held, self.keepers", "held_until_its_event", "stream, self.held, None"),
        ("self.mark(stream, x, out)", "held_until_that_work", "self.mark(stream, None, None)"),
        ("orphans.append(self)", "outlive_a_dropped_communicator"),
    ],
    "_calls/_streams.pxd": [
        ("handle.gpu.order(call.partner, call.stream)", VIEW),
        ("handle.gpu.order(call.stream, call.partner)", VIEW),
    ],
    "_calls/_streams.pyx": [
        ("source_kind.must_hold(x, source, stream, call.stream)", "chosen_stream_has_read_it"),
        ("target_kind.must_hold(out, target, stream, call.stream)", DROPPED),
        ("is_capturing(call.stream))", "captured_with_a_named_stream", "False)"),
        ("hold = found == COMPLETE", "needs_no_stream_follows", "hold = False"),
        ("source_kind.guard(x, source, first)", DROPPED),
        ("target_kind.guard(out, target, second)", DROPPED),
        ("keep_in_order(handle, caller, call, first)", "the_views_own_stream"),
        ("keep_in_order(handle, caller, call, first)", VIEW, "0", 1),
        ("keep_in_order(handle, caller, call, second)", VIEW),
        ("handle.gpu.order(own, stream)", "new_result_on_a_chosen_stream"),
    ],
    "_calls/_collectives.pyx": [
        ("keep_in_order(handle, caller, &call, other)", "weights_and_scalars"),
        ("wait_for_allocation(handle, call.stream, out, target_kind, &target)", "new_result_on"),
    ],
    "_calls/_exchange.pyx": [
        ("wait_for_allocation(handle, call.stream, out, target_kind, &target)", "new_halo_on"),
    ],
    "_calls/_launch.pyx": [
        ("follow_partner(handle, call)", VIEW),
        ("lead_partner(handle, call)", VIEW),
        ("note(call.stream, x, out)", DROPPED, "note(call.stream, None, None)"),
        ("(x, factor.array), out, True", DROPPED, "x, out, True"),
        ("partner_keeper(handle, call)", "keeps_the_cupy_streams"),
        ("handle.work.pin(x, out)", "keeps_its_array_until_abort"),
        ("handle.synchronize(deadline)", "barrier_waits_for_the_slowest"),
        ("handle.gpu.order(scratch[0], call.stream)", "barrier_on_any_stream"),
    ],
    "_calls/_group.pyx": [
        ("follow_partner(handle, &entry.call)", "lone_ranks_call"),
        ("partner_keeper(handle, call)", "keeps_the_cupy_streams"),
        ("follow_partner(entry.handle, &entry.call)", VIEW),
        ("lead_partner(entry.handle, &entry.call)", VIEW),
        ("if entry.hold else", DROPPED, "if False else"),
        ("entry.handle.work.pin(entry.x, entry.out)", "keeps_its_array_until_abort"),
    ],
    "_calls/_lending.pyx": [
        ("follow_partner(handle, call)", VIEW),
        ("lead_partner(handle, call)", VIEW),
        ("x if hold else None, out if hold else None", DROPPED, "None, None"),
    ],
    "_calls/_shared_stream.py": [
        ("gpu.order(other, address)", "both_libraries_work_around_it"),
        ("stack.callback(gpu.order, address, other)", "both_libraries_work_around_it"),
    ],
    "_calls/_channel.pyx": [
        ("self.handle.gpu.order(stream, self.side_stream())", FORMS),
        ("self.handle.gpu.order(self.side_stream(), stream)", FORMS),
        ("self.handle.synchronize(Deadline(self.caller, self.handle.timeout))", FORMS),
        ("self.wait()", "plain_data_times_out"),
        ("self.wait()", FORMS, "0", 1),
        ("self.wait()", "plain_data_times_out", "0", 2),
        ("owner, self.host_memory, True", "kept_until_abort", "None, None, True"),
    ],
    "_transfer/_packing.pyx": [("channel.wait()", "of_host_memory_times_out")],
    "_transfer/_moving.py": [
        *(("channel.follow(streams)", FORMS, "0", each) for each in range(3)),
        ("channel.lead(streams)", "leaves_no_copy_behind"),
        ("channel.lead(streams)", FORMS, "0", 1),
        *(("channel.wait()", FORMS, "0", each) for each in range(4)),
    ],
    "_transfer/_checksums.py": [
        ("channel.wait()", "checksum_is_in_order", "0", each) for each in range(2)
    ],
    "_watch/_check_mode.py": [("handle.work.hold(channel.host_memory)", "cannot_see_is_named")],
    "_lifecycle/_children.py": [("parent.synchronize(deadline)", "behind_stuck_work")],
    "_lifecycle/_closing.py": [
        ("handle.synchronize(deadline)", "aborts_the_work_that_it_waits_for"),
    ],
    "_lifecycle/_garbage_collection.py": [("is_busy(handle)", "frees_it_without_its_peers")],
    "nccl4py/_lent.py": [("_ncclink_arrays = arrays", "what_nccl_would_misread", "_kept = None")],
    "_lifecycle/_pausing.py": [("handle.synchronize(deadline)", "suspend_waits")],
    "_lifecycle/_registration.py": [
        ("handle.work.hold((slot, x))", "until_abort"),
        ("_memory_in_use[self._key] = x", "leaked_handle_keeps", "_memory_in_use[self._key] = 0"),
        ("handle.synchronize(deadline)", "deregistration_waits"),
    ],
    "_communicator.pyx": [
        ('handle.synchronize(Deadline("synchronize", timeout, handle.timeout))', "has_read_it")
    ],
    "torch/_hooks.py": [("_kept_streams.setdefault(address, stream)", "restores_all_after")],
    "torch/_shards.py": [("local.wait()", "still_on_its_way", "local.elem")],
    "torch/_backend/_work.py": [
        ("handle.synchronize(Deadline(batch.caller", "blocking_wait", "((batch.caller"),
        ("self.wait()", BACKEND),
    ],
    "torch/_backend/_launcher.pyx": [
        ("launcher.gpu.order(self.current_stream(), launcher.side_address)", BACKEND),
        ("hold_until_done(launcher.handle, launcher.side_address, self.storages)", "are_kept_when"),
        ("self.end.order(self.current_stream())", BACKEND),
        ("self.end.order(stream.cuda_stream)", BACKEND),
        ("copy.record_stream(torch.cuda.current_stream(copy.device))", "staged_copies"),
    ],
    "ops/_dispatch/_async_kernels.py": [
        ("tensor.record_stream(_side_stream(tensor.device))", ASYNC),
        ("running.tensors.append(x := ", OVERLAP + " or " + ASYNC, "(x := "),
        ("side.wait_stream(torch.cuda.current_stream(x.device))", OVERLAP),
        ("stream.wait_event(running.end)", OVERLAP),
        ("torch.cuda.current_stream(x.device).record_event()", "a_held_gradient", "None"),
        ("tensor.record_stream(stream)", ASYNC),
    ],
    "ops/_dispatch/_process_groups.py": [
        ("work.wait()", "on_torchs_own_backend"),
        *(("work.wait()", "late_peer_on_gloo", "0", each) for each in (1, 2)),
    ],
    "ops/_dispatch/_native.pyx": [
        ("handle.work.pin(hold(request.send), hold(request.recv))", "buffers_stay_until_the_abort")
    ],
    "weights/_engines/_link.py": [
        ("channel.follow(streams)", "goes_through_the_device"),
        ("channel.wait()", "goes_through_the_device"),
        ("channel.wait()", "goes_through_the_device", "0", 1),
    ],
    "../native/direct.c": [
        ("retain_tensor(request->send), retain_tensor(request->recv)", "bound_from_c"),
        ("torch.synchronize_stream(call->stream, device)", "bound_from_c"),
    ],
}
REMOVALS = [
    Removal(f"ncclink/{file}".replace("ncclink/../", ""), *row)
    for file, rows in _TABLE.items()
    for row in rows
]
