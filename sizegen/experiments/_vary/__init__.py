"""`vary`: the worst-case error as one thing that the theorem depends on changes."""
