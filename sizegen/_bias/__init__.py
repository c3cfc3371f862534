"""What the encodings in `sizegen.rpe` are made of: the base classes, operands' roles, and checked terms."""

from sizegen._bias.base import Bias, span_of, summands
from sizegen._bias.dense import Dense
from sizegen._bias.encoding import KINDS, Encoding
from sizegen._bias.graph_rows import hop_rows, walk_rows
from sizegen._bias.graphs import GRAPH_ROLES, OfGraph, Panels, adjacency_of, checked_steps
from sizegen._bias.intervals import Interval
from sizegen._bias.points import POINT_ROLES, distance_range, distances, validate_points
from sizegen._bias.roles import Layout, Role, flatten_batch, per_head, per_key, per_pair, per_query, whole
from sizegen._bias.tables import look_up, table_range
from sizegen._bias.term import Term

__all__ = [
    "GRAPH_ROLES",
    "KINDS",
    "POINT_ROLES",
    "Bias",
    "Dense",
    "Encoding",
    "Interval",
    "Layout",
    "OfGraph",
    "Panels",
    "Role",
    "Term",
    "adjacency_of",
    "checked_steps",
    "distance_range",
    "distances",
    "flatten_batch",
    "hop_rows",
    "look_up",
    "per_head",
    "per_key",
    "per_pair",
    "per_query",
    "span_of",
    "summands",
    "table_range",
    "validate_points",
    "walk_rows",
    "whole",
]
