import pytest

from tests.faults import network
from tests.faults.campaign import run_campaign
from tests.faults.job import ENGINES
from tests.faults.stalls import Plan, run_plans


@pytest.mark.parametrize("engine", ENGINES)
def test_every_survivor_of_a_fault_gets_an_error_in_time_or_recovers(engine):
    outcomes = run_campaign(engine, 20)
    assert {each for outcome in outcomes.values() for each in outcome} == {
        "finished",
        "recovered",
        "error",
    }


@pytest.mark.parametrize("engine", ENGINES)
def test_every_survivor_names_the_victim_alone_and_only_the_survivors_go_on(engine):
    plans = [
        Plan(4, 1, "stopped", "pipeline", child=True, survivors_exit=True),
        Plan(3, 0, "stopped", "two communicators", blocking=True),
        Plan(3, 2, "late", "all_reduce", blocking=True),
        Plan(4, 3, "late", "two communicators", child=True, survivors_exit=True),
        Plan(4, 0, "dead", "barrier", child=True),
        Plan(3, 1, "exception", "pipeline", blocking=True),
        Plan(4, 2, "other call", "pipeline"),
    ]
    assert run_plans(engine, plans, 4) == []


def test_late_and_lost_packets_blame_nobody_and_a_rank_that_is_cut_off_stays_behind():
    if reason := network.why_unavailable():
        pytest.skip(reason)
    plans = [
        Plan(3, 0, "cut off", "all_reduce"),
        Plan(4, 1, "late", "pipeline", child=True, lossy=True, seed=1),
        Plan(3, 2, "dead", "two communicators", lossy=True, seed=2),
    ]
    assert run_plans("unkind", plans) == []
