"""`transfer`: a classifier trained on small inputs and tested on larger ones, as in the paper's Figure 4."""
