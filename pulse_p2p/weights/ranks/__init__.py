"""Publishing a sharded model: each rank compares its own shard, and sends the sender what has changed."""
