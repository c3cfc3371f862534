"""Records on disk, and the summaries, tables and figures that are made of them."""
