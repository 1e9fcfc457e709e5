"""Which waiting calls can no longer finish, judging by how long their action has been taking."""

from collections import deque

_SAMPLES = 16
_ACTIONS = 1024
_HEADROOM = 1.25
_SLACK = 0.005
# A call that has spent less of its budget than this is not in a backlog.
_SPENT = 0.1


class RunTimes:
    """The latest run times of each action, as one process has seen them."""

    def __init__(self) -> None:
        self._recent: dict[str, deque[float]] = {}

    def record(self, action: str, seconds: float) -> None:
        recent = self._recent.get(action)
        if recent is None:
            if len(self._recent) >= _ACTIONS:
                self._recent.clear()
            recent = self._recent[action] = deque(maxlen=_SAMPLES)
        recent.append(seconds)

    def is_hopeless(self, action: str, budget: float, left: float) -> bool:
        if left > budget * (1 - _SPENT):
            return False
        # A run longer than this call's whole budget was a different sort of call.
        runs = [run for run in sorted(self._recent.get(action, ())) if run < budget]
        return bool(runs) and left < runs[len(runs) * 3 // 4] * _HEADROOM + _SLACK
