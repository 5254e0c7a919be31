"""A call inside `verify`, beside the same call outside it."""

from dataclasses import dataclass

import sdpa_dispatch as sd

from .attention import AroundCall


@dataclass(frozen=True)
class Verified(AroundCall):
    rivals = ()

    def contest(self, device):
        contest = self.call.contest(device)
        ours = contest.contenders["ours"]
        return contest._replace(contenders={"ours": ours._replace(context=sd.verify), "unverified": ours})
