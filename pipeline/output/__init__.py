"""From solved shards to the files in OUTPUT."""
