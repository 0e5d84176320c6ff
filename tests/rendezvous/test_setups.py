"""Ranks compare NCCL's version, their configs and their variables when they meet."""

import concurrent.futures
import os
from unittest import mock

import pytest

import ncclink
from ncclink import Communicator, Config
from ncclink._bindings import _nccl
from ncclink._config._use import prepare
from ncclink._rendezvous import CARD_BYTES
from ncclink._rendezvous._outcome import LONGEST_ENTRY, conclude, longest_outcome
from ncclink._rendezvous._setups import compare, describe
from tests.rendezvous.test_rendezvous import DictStore, use_and_close
from tests.support.processes import HOST, on_ranks, on_unkind
from tests.support.timing import in_thread

ELSEWHERE = {"NCCL_HOSTID": "another machine"}
CANNOT_WORK = [
    ({"version": 22809}, {}, "version is 2.28.9 on rank 0, and 2.30.7 on rank 1"),
    ({"version": 22203}, {"version": 22304}, "different NCCLs"),
    ({"host": True}, {}, "2.30.7 (the host library) on rank 0"),
    ({"check": True}, {}, "NCCLINK_CHECK is enabled on rank 0, and disabled on rank 1"),
    ({"NCCL_ALGO": "Ring"}, {"NCCL_ALGO": "tree,NVLS"}, "no algorithm in common"),
    ({"NCCL_PROTO": "^LL,LL128"}, {"NCCL_PROTO": "LL"}, "no protocol in common"),
    ({"max_ctas": 4}, {"min_ctas": 8}, "min_ctas is unset on rank 0, and 8 on rank 1"),
    ({"NCCL_MAX_NCHANNELS": "1"}, {"NCCL_MIN_CTAS": "2"}, "numbers of channels"),
    ({"NCCL_MIN_NRINGS": "8", "max_ctas": 2}, {"max_ctas": 4}, "numbers of channels"),
    ({"NCCL_BUFFSIZE": "8388608"}, {}, "NCCL_BUFFSIZE is '8388608' on rank 0, and unset on"),
    ({"net_name": "IB"}, {"NCCL_NET": "Socket", **ELSEWHERE}, "different networks"),
]
MAY_WORK = [
    ({"version": 21805}, {"version": 22203}, "NCCL's version"),
    ({"NCCL_ALGO": "Ring"}, {}, "NCCL_ALGO"),
    ({"NCCL_ALGO": "Ring"}, {"NCCL_ALGO": "allreduce:tree"}, "NCCL_ALGO"),
    ({"NCCL_ALGO": "Ring", "version": 22304}, {"NCCL_ALGO": "Tree", "version": 22304}, "NCCL_ALGO"),
    ({"NCCL_PROTO": "^LL"}, {"NCCL_PROTO": "simple"}, "NCCL_PROTO"),
    ({"max_ctas": 4}, {"max_ctas": 8}, "max_ctas"),
    ({"NCCL_MIN_NCHANNELS": "100"}, {"NCCL_MIN_NCHANNELS": "64"}, "NCCL_MIN_NCHANNELS"),
    ({"NCCL_MAX_NCHANNELS": "0"}, {"NCCL_MAX_NCHANNELS": "1"}, "NCCL_MAX_NCHANNELS"),
    ({"NCCL_BUFFSIZE": "0x400000"}, {}, "NCCL_BUFFSIZE"),
    ({"NCCL_BUFFSIZE": "8388608"}, ELSEWHERE, "NCCL_BUFFSIZE"),
    ({"net_name": "IB"}, {"net_name": "Socket"}, "net_name"),
    ({"net_name": "IB"}, {"net_name": "ib", **ELSEWHERE}, "net_name"),
    ({"net_name": "IB"}, ELSEWHERE, "net_name"),
    ({"blocking": False}, {}, "blocking"),
    ({"NCCL_P2P_DISABLE": "1"}, {}, "NCCL_P2P_DISABLE"),
    ({"NCCL_OF_A_PLUGIN": "a=\udcff\n"}, {}, "NCCL_OF_A_PLUGIN"),
]
RIGHTLY_DIFFERENT = (
    "DEBUG_FILE TOPO_DUMP_FILE TOPO_FILE CONF_FILE SOCKET_IFNAME OOB_NET_IFNAME HOSTID IB_HCA "
    "IB_GID_INDEX RAS_ADDR PROXY_CPUSET MNNVL_CLIQUE_ID HOME LIB_DIR"
)


def setup(version=23007, host=False, check=False, **given):
    variables = {name: given.pop(name) for name in list(given) if name.isupper()}
    with (
        mock.patch.dict(os.environ, variables),
        mock.patch.multiple(_nccl, version=lambda: version, is_host=lambda: host),
    ):
        return describe(prepare("test", Config(**given), version)[1], check)


@on_unkind()
def test_only_what_cannot_work_is_refused_and_the_rest_is_listed(tmp_path):
    for first, second, reason in CANNOT_WORK:
        assert reason in compare([setup(**first), setup(**second)])[0]
        assert compare([setup(**first), setup(**first | ELSEWHERE)]) == ("", ())
    for first, second, name in MAY_WORK:
        conflict, (line,) = compare([setup(**first), setup(**second)])
        assert not conflict and line.startswith(f"{name} is ")
    own = {f"NCCL_{name}": "mine" for name in RIGHTLY_DIFFERENT.split()}
    unusual = setup(comm_name="mine", blocking=True, NCCLINK_SECRET="sesame", OTHER="1", **own)
    assert compare([unusual, setup()]) == ("", ()) and b"sesame" not in unusual
    (tmp_path / "conf").write_text("NCCL_PROTO=LL\n")
    from_a_file = setup(NCCL_CONF_FILE=str(tmp_path / "conf"))
    assert "no protocol" in compare([from_a_file, setup(NCCL_PROTO="Simple")])[0]


@on_unkind()
def test_the_outcome_stays_short_however_many_ranks_differ_in_however_much():
    card, usual = bytes(CARD_BYTES), setup()
    entries = [card + usual] * 4096
    assert len(conclude(entries).packed()) == 128 + 4096 * CARD_BYTES and len(usual) < 1000
    entries[77] = card + setup(NCCL_ALGO="Ring")
    assert conclude(entries).differences == (
        "NCCL_ALGO is 'Ring' on rank 77, and unset on ranks 0, 1, 2, 3, 4, 5, 6, 7 and 4087 more",
    )
    for rank in range(6):
        entries[rank] = card + setup(**{f"NCCL_{n}": f"{rank}" * 2000 for n in range(200)})
    entries[6] = card + bytes(range(256))
    outcome = conclude(entries)
    assert max(map(len, entries)) <= LONGEST_ENTRY and not outcome.conflict
    assert len(outcome.differences) == 11 and len(outcome.packed()) < longest_outcome(4096)


@on_unkind()
def test_a_conflict_comes_before_nccl_starts_and_before_rank_0s_store_can_end(nccl):
    class EndsWithRank0(DictStore):
        def get(self, key):
            if key.endswith("outcome"):  # a slow rank, which gives rank 0 time to leave
                concurrent.futures.wait([leader], 0.3)
                assert not leader.done()
            return super().get(key)

    store = EndsWithRank0()
    leader = in_thread(lambda: Communicator.from_store(store, 2, 0, config=Config(max_ctas=2)))
    with pytest.raises(ncclink.MismatchError):
        Communicator.from_store(store, 2, 1, config=Config(min_ctas=4))
    assert isinstance(leader.exception(60), ncclink.MismatchError)
    assert nccl.calls("GetUniqueId") == nccl.calls("Init") == []


@on_ranks(3, [HOST])
def test_every_rank_gets_the_error_and_can_meet_again(rank):
    os.environ["NCCL_ALGO"] = "Tree" if rank == 2 else "Ring"
    expected = "NCCL_ALGO is 'Tree' on rank 2, and 'Ring' on ranks 0, 1; make this the same"
    with pytest.raises(ncclink.MismatchError, match=f"^init: .*{expected}"):
        ncclink.init()
    os.environ["NCCL_ALGO"] = "Tree,Ring" if rank == 2 else "Ring"
    comm = ncclink.init()
    (difference,) = ncclink._communicator.open_handle(comm, "test").directory.differences
    assert difference == "NCCL_ALGO is 'Tree,Ring' on rank 2, and 'Ring' on ranks 0, 1"
    use_and_close(comm, 3)
