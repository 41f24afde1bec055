"""The float model as users give it: found, checked, converted and adapted."""
