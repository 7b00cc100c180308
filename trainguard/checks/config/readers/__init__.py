"""Each reads facts from live objects or files."""
