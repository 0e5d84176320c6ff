"""Puts the ranks of one machine on its GPUs, even where there are too few."""

from typing import NamedTuple


class Placement(NamedTuple):
    ranks: int
    gpus: int

    @property
    def shares(self) -> bool:
        return self.ranks > self.gpus

    def environment(self, rank: int) -> dict[str, str]:
        """NCCL refuses two ranks on one GPU only if it takes them to be on one machine."""
        if not self.shares:
            return {}
        return {
            "LOCAL_RANK": str(rank % self.gpus),
            "NCCL_HOSTID": f"ncclink-rank-{rank}",
            "NCCL_NET": "Socket",
            "NCCL_SOCKET_IFNAME": "lo",
            "NCCL_MNNVL_ENABLE": "0",  # NVLink between machines would make them one again
        }

    def __str__(self) -> str:
        text = f"{self.ranks} rank(s) on {min(self.ranks, self.gpus)} GPU(s)"
        how = " (ranks share a GPU: each has its own NCCL_HOSTID, and they use loopback sockets)"
        return text + how * self.shares
