"""Where the ranks of a running mesh are, and so which of them share a node's fast links."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from autoshard.costs.model import CostModel

_MOST_GPUS_IN_A_HOST = 8  # a larger `node_size` describes an NVLink domain of several hosts, such as an NVL72 rack


class Topology(NamedTuple):
    """Says where the ranks of a running mesh are. Tuples have one entry for each rank, in row-major mesh order."""

    ranks: tuple[int, ...]  # in the world
    hosts: tuple[int, ...]  # empty if the other ranks do not exist, as under a fake process group
    ranks_per_device: int  # the most that share one device's memory
    backend: str

    @classmethod
    def of(cls, ranks: tuple[int, ...], places: Sequence[tuple[str, str]], backend: str) -> Topology:
        """`places` has each rank's host and device."""
        numbers = {name: index for index, name in enumerate(dict.fromkeys(host for host, _ in places))}
        return cls(ranks, tuple(numbers[host] for host, _ in places), max(Counter(places).values()), backend)

    def node_size(self) -> int:
        """The node size that the hosts show, for a job whose launcher does not say."""
        most = max(Counter(self.hosts).values())
        if len(set(self.hosts)) > 1:
            return most
        return next(size for size in itertools.count(most) if min(self.ranks) // size == max(self.ranks) // size)

    def nodes(self, costs: CostModel) -> tuple[int, ...]:
        """Each rank's node: its host or, where the hosts do not tell, its block of `node_size` ranks in the world."""
        spans_hosts = costs.device_type == "cuda" and costs.node_size > _MOST_GPUS_IN_A_HOST
        if len(set(self.hosts)) > 1 and not spans_hosts:
            return self.hosts
        return tuple(rank // costs.node_size for rank in self.ranks)
