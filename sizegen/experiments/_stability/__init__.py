"""`stability`: how fast an encoding's values on a sample approach their limit, which is the paper's rho."""
