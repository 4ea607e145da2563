"""Lets the ranks that are left of a job be planned for as a job of their own."""

import dataclasses
from collections.abc import Sequence

from adaptrain._planning.profile import Measurement, Placement
from adaptrain._planning.strategy import ROOT, Strategy, Tree


class Survivors:
    def __init__(self, job: Placement, ranks: Sequence[int]) -> None:
        self.ranks = tuple(ranks)
        self._lost = tuple(sorted(set(range(len(job.host_of_rank))).difference(ranks)))
        self._hosts = list(dict.fromkeys(job.host_of_rank[rank] for rank in ranks))
        self.placement = Placement(
            tuple(self._hosts.index(job.host_of_rank[rank]) for rank in ranks),
            tuple(job.host_names[host] for host in self._hosts),
            tuple(job.numa_node_of_rank[rank] for rank in ranks),
        )

    def strategy_in_job(self, strategy: Strategy) -> Strategy:
        """Lost ranks come last, and as leaves. The engine skips them."""
        if len(strategy.cycle) == len(self.ranks) + len(self._lost):
            return strategy
        cycle, pairs = (
            (*(self.ranks[place] for place in order), *self._lost)
            for order in (strategy.cycle, strategy.pairs)
        )
        trees = tuple(map(self._tree_in_job, strategy.trees))
        return dataclasses.replace(strategy, cycle=cycle, pairs=pairs, trees=trees)

    def link_in_job(self, link: Measurement) -> Measurement:
        hosts = self._hosts
        return dataclasses.replace(link, source=hosts[link.source], target=hosts[link.target])

    def _tree_in_job(self, tree: Tree) -> Tree:
        parents = dict.fromkeys(self._lost, self.ranks[tree.root])
        for rank, parent in zip(self.ranks, tree.parents, strict=True):
            parents[rank] = ROOT if parent == ROOT else self.ranks[parent]
        return Tree(tree.share, tuple(parent for _, parent in sorted(parents.items())))
