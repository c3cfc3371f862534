"""What the encodings in `sizegen.rpe` are made of: the base classes, operands' roles, and checked terms."""

from sizegen._bias.base import Bias, span_of, summands
from sizegen._bias.dense import Dense
from sizegen._bias.edge_lists import KEY_BITS, NO_PAIR, sorted_edges
from sizegen._bias.encoding import KINDS, Encoding
from sizegen._bias.functions import term_of
from sizegen._bias.graph_rows import hop_rows, walk_rows
from sizegen._bias.graphs import GRAPH_ROLES, OfGraph, Panels, adjacency_of, checked_steps
from sizegen._bias.intervals import Interval
from sizegen._bias.narrow_coords import grid_coords
from sizegen._bias.of_points import OfPoints, Part
from sizegen._bias.periodic import PERIODIC_ROLES, distance_range, fits_cpu_kernels, pair_distance
from sizegen._bias.points import (
    POINT_ROLES,
    ROUNDING,
    distances,
    greatest_distance,
    least_distance,
)
from sizegen._bias.positions import (
    FARTHEST,
    offsets_of,
    position_of,
    positions_of,
    require_position,
    shifted_in_runs,
    warn_if_causal_ignores_start,
)
from sizegen._bias.roles import (
    Layout,
    Role,
    Tokens,
    flatten_batch,
    per_head,
    per_key,
    per_pair,
    per_query,
    whole,
)
from sizegen._bias.table_checks import checked_knots, checked_types, require_integers, require_interpolation
from sizegen._bias.tables import look_up, table_bound, visible_columns
from sizegen._bias.term import Term

__all__ = [
    "FARTHEST",
    "GRAPH_ROLES",
    "KEY_BITS",
    "KINDS",
    "NO_PAIR",
    "PERIODIC_ROLES",
    "POINT_ROLES",
    "ROUNDING",
    "Bias",
    "Dense",
    "Encoding",
    "Interval",
    "Layout",
    "OfGraph",
    "OfPoints",
    "Panels",
    "Part",
    "Role",
    "Term",
    "Tokens",
    "adjacency_of",
    "checked_knots",
    "checked_steps",
    "checked_types",
    "distance_range",
    "distances",
    "fits_cpu_kernels",
    "flatten_batch",
    "greatest_distance",
    "grid_coords",
    "hop_rows",
    "least_distance",
    "look_up",
    "offsets_of",
    "pair_distance",
    "per_head",
    "per_key",
    "per_pair",
    "per_query",
    "position_of",
    "positions_of",
    "require_integers",
    "require_interpolation",
    "require_position",
    "shifted_in_runs",
    "sorted_edges",
    "span_of",
    "summands",
    "table_bound",
    "term_of",
    "visible_columns",
    "walk_rows",
    "warn_if_causal_ignores_start",
    "whole",
]
