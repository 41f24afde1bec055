"""What is chosen from solved shards: each weight's width, and the operators that stay float."""
