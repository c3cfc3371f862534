"""`audit`: whether, and how fast, the output of a user's own model settles as its input grows."""
