import pytest

from tests.faults.campaign import ENGINES, run_campaign


@pytest.mark.parametrize("engine", ENGINES)
def test_every_survivor_of_a_fault_gets_an_error_in_time_or_recovers(engine):
    outcomes = run_campaign(engine, 20)
    assert {each for outcome in outcomes.values() for each in outcome} == {
        "finished",
        "recovered",
        "error",
    }
