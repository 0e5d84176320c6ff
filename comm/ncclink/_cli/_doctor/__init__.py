"""`ncclink doctor`: what is installed, what is wrong with it, and whether it works."""

import json

from . import _problems, _proof, _report, _survey


def main(as_json: bool, check: bool, timeout: float) -> int:
    """Only a failed check is an error: a problem may not concern this user."""
    if check and _proof.is_under_launcher():
        proof = _proof.run_as_one_rank(timeout)
        if proof["rank"] == 0 or not proof["passed"]:
            print(json.dumps({"check": proof}, indent=2) if as_json else _report.of_proof(proof))
        return 0 if proof["passed"] else 1

    found = _survey.survey(timeout)
    if not (found["gpus"]["devices"] and _survey.has_nccl(found["libraries"])):
        found["host_library"] = _proof.try_host_library(timeout)
    found["problems"] = _problems.find(found)
    if not as_json:
        print(_report.of_survey(found), flush=True)
    if check:
        found["check"] = _proof.run_locally(found, timeout)
    if as_json:
        print(json.dumps(found, indent=2))
    elif check:
        print("\n" + _report.of_proof(found["check"]))
    return 1 if check and not found["check"]["passed"] else 0
