"""A table as Python sees it: its resource, lookups, stored state and shards."""
