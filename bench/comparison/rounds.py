"""Runs a row's contenders in turn, and reduces their rounds to ratios."""

import statistics
from dataclasses import dataclass, field

from comparison.contenders import Contender, Figures, Missing
from comparison.line import Line
from comparison.processes import Failed
from comparison.setting import Setting


@dataclass
class Rounds:
    """A contender has a figure for every round, or else a failure."""

    figures: dict[Contender, list[Figures]] = field(default_factory=dict)
    failures: dict[Contender, Failed] = field(default_factory=dict)


def run_rounds(contenders: list[Contender], count: int, setting: Setting) -> Rounds:
    """Each round starts fresh processes, and reverses the order, so that drift favours nobody."""
    rounds = Rounds({contender: [] for contender in contenders})
    teams: dict[Contender, list[Contender]] = {}
    for contender in rounds.figures:
        teams.setdefault(contender.team, []).append(contender)
    for index in range(count):
        for key, team in list(teams.items())[:: -1 if index % 2 else 1]:
            try:
                results = team[0].measure([contender.job for contender in team], setting)
            except Failed as failure:
                for contender in teams.pop(key):
                    rounds.failures[contender] = failure
                    del rounds.figures[contender]
            else:
                for contender, figures in zip(team, results, strict=True):
                    rounds.figures[contender].append(figures)
    return rounds


@dataclass(frozen=True)
class Outcome:
    """One line's figures, by round."""

    line: Line
    ours: list[float]
    peers: dict[str, list[float]]
    failures: dict[Contender, Failed]

    @classmethod
    def of(cls, line: Line, rounds: Rounds) -> "Outcome":
        def series(contender: Contender) -> list[float]:
            return [figures[line.metric] for figures in rounds.figures.get(contender, [])]

        peers = {peer.name: series(peer) for peer in line.peers if peer in rounds.figures}
        failures = {c: why for c, why in rounds.failures.items() if c in (line.ours, *line.peers)}
        return cls(line, series(line.ours), peers, failures)

    @property
    def fastest(self) -> str | None:
        """The peer with the best median."""
        return min(self.peers, key=lambda name: statistics.median(self.peers[name]), default=None)

    @property
    def ratios(self) -> list[float]:
        """Above 1, towline was faster in that round."""
        if self.fastest is None or not self.ours:
            return []
        pairs = zip(self.peers[self.fastest], self.ours, strict=True)
        return [theirs / ours for theirs, ours in pairs]

    @property
    def verdict(self) -> str:
        line = self.line
        if not self.ours:
            return "skipped" if isinstance(self.failures[line.ours], Missing) else "FAILED"
        if line.target is None:
            return ""
        if not line.peers:
            figure = statistics.median(self.ours)
            if line.goal is not None and figure < line.goal:
                return "goal"
            return "met" if figure < line.target else "MISSED"
        if not self.ratios:
            if all(isinstance(self.failures.get(peer), Missing) for peer in line.peers):
                return "skipped"
            return "FAILED" if self.failures else ""
        ratio = statistics.median(self.ratios)
        if line.goal is not None and ratio >= line.goal:
            return "goal"
        return "met" if ratio >= line.target else "MISSED"
