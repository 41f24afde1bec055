"""Running models from end to end, and comparing what they give."""
