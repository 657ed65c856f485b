"""Ranks and resizes, done the slow and obvious way with lists."""


class Model:
    def __init__(self, order: list[int], shard_by: str, world_size: int) -> None:
        self.shard_by = shard_by
        self._deal(order, world_size)

    def _deal(self, order: list[int], world_size: int) -> None:
        self.queues = [order[rank::world_size] for rank in range(world_size)]
        if self.shard_by == "block":
            keys = iter(order)
            self.queues = [[next(keys) for _ in queue] for queue in self.queues]

    def resize(self, world_size: int) -> None:
        if self.shard_by == "block":
            left = [key for queue in self.queues for key in queue]
        else:
            longest = range(len(self.queues[0]))
            left = [queue[at] for at in longest for queue in self.queues if at < len(queue)]
        self._deal(left, world_size)

    def has_step(self, batch_size: int, drop_last: bool) -> bool:
        return len(self.queues[-1]) >= batch_size if drop_last else bool(self.queues[0])

    def step(self, batch_size: int) -> list[list[int]]:
        """Return each rank's next batch, without fill."""
        batches = [queue[:batch_size] for queue in self.queues]
        self.queues = [queue[batch_size:] for queue in self.queues]
        return batches
