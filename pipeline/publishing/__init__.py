"""From OUTPUT to the Hub, or to a zip."""
