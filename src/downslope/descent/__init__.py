"""The one loop, update rules and engines."""
