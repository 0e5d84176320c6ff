import pytest

from tests.faults.disagreement import ENGINES, run_seeds
from tests.support.forking import with_imported
from tests.support.optional import require_torch_with_cuda


@pytest.mark.parametrize("engine", ENGINES)
def test_every_rank_names_the_odd_call_and_no_correct_program_is_refused(engine):
    require_torch_with_cuda()
    with with_imported("torch"):
        run_seeds(engine, faulty=range(21), correct=range(6))  # each fault, in each way
