"""The cache of plans: a call that repeats the last one of its kind need not be planned again."""

from typing import Generic, TypeVar

from ._agreement import Agreement, Heard

_Plan = TypeVar("_Plan")


class PlanCache(Generic[_Plan]):
    """One plan for each `kind` of call. A plan must keep no array and no reference alive."""

    def __init__(self, agreement: Agreement, kind: str) -> None:
        self._agreement, self._kind, self._plans = agreement, kind, agreement.kept.plans
        self.latest: _Plan | None
        self._identity, self.latest = self._plans.get(kind, (None, None))

    def agree(self, fits: bool, flag: bool = False) -> Heard:
        """A round, after which `latest` is None unless all ranks have one plan that still `fits`.

        Each view of a communicator has its own cache, so the ranks' latest plans can differ.
        """
        heard = self._agreement.round(self._identity if fits else None, flag=flag)
        if not (fits and heard.agreed):
            self._plans.pop(self._kind, None)
            self._identity = self.latest = None
        return heard

    def keep(self, plan: _Plan, identity: bytes | None = None) -> None:
        """`identity` is the same on all ranks. Without it, `plan` is a new form of `latest`."""
        self._identity, self.latest = identity or self._identity, plan
        self._plans[self._kind] = self._identity, plan
