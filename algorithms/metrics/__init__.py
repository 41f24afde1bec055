"""How far a result is from its float original."""
