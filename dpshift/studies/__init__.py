"""From a config to planned runs, their measurements and a stored folder."""
