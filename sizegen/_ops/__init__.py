"""The attention op: argument checks, dispatch, autograd and the row-block driver."""
