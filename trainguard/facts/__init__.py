"""Plain data about a run. Rules read nothing else, so none of it needs torch."""
