"""`shardquant evaluate`."""
