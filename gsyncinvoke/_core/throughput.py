"""How fast a task's items end."""

from time import monotonic

_WINDOW = 10.0


class Throughput:
    """Items a second over the last few seconds, from readings of the number that have ended."""

    def __init__(self) -> None:
        self._readings: list[tuple[float, int]] = []

    def measure(self, ended: int) -> float | None:
        """Add a reading. None until some item has ended since the first."""
        # A copy, because a web server's threads may share this object.
        now, readings = monotonic(), list(self._readings)
        if readings and ended < readings[-1][1]:
            # A retry has taken failed items back.
            readings.clear()
        if len(readings) > 1 and readings[-2][1] == ended:
            readings.pop()
        readings.append((now, ended))
        # For slow items the window grows, so that it always holds some progress.
        while len(readings) > 2 and now - readings[1][0] > _WINDOW and readings[1][1] < ended:
            del readings[0]
        self._readings = readings
        then, before = readings[0]
        return (ended - before) / (now - then) if ended > before and now > then else None
