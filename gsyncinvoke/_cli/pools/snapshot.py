"""What `status` reads."""

from collections import Counter
from time import monotonic
from typing import Any

from ..._launcher.servers import count_dropped_records, find_generations, read_pools


class Snapshot:
    """This user's pools and dispatchers at one moment."""

    def __init__(self, temp_dir: str | None) -> None:
        generations = find_generations(temp_dir)
        self.pools = dict(read_pools([pool for each in generations for pool in each.pools()]))
        self.taken_at = monotonic()
        self.dispatchers = [one for each in generations for one in each.dispatchers()]
        self.is_empty = not self.pools and not self.dispatchers
        # By the server's pid.
        self.dropped_records: Counter[int] = Counter()
        for each in generations:
            self.dropped_records[each.server_pid] += count_dropped_records(each.runtime)

    def as_json(self) -> dict[str, Any]:
        def complete(reading: dict[str, Any]) -> dict[str, Any]:
            return {**reading, "dropped_log_records": self.dropped_records[reading["server_pid"]]}

        found = {"pools": list(map(complete, self.pools.values()))}
        if self.dispatchers:
            found["dispatchers"] = list(map(complete, self.dispatchers))
        return found

    def problem(self) -> str | None:
        # During a reload the old generation may be leaving, and the new one still starting.
        alive = {
            (pool.name, pool.server_pid)
            for pool, reading in self.pools.items()
            if any(worker["state"] in ("idle", "busy") for worker in reading["workers"])
        }
        for pool in self.pools:
            if (pool.name, pool.server_pid) not in alive:
                return f"Pool {pool.name!r} has no live worker."
        healthy = {pool.server_pid for pool in self.pools} | {
            each["server_pid"]
            for each in self.dispatchers
            if each["state"] in ("running", "stopping")
        }
        for each in self.dispatchers:
            if each["server_pid"] not in healthy:
                return f"The dispatcher of server {each['server_pid']} is not running."
        return None
