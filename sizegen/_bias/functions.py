"""The terms that come from a user's function. Each distinct program is a kind of its own."""

import functools
import hashlib
from typing import Any, ClassVar

from sizegen._bias.encoding import Encoding
from sizegen._bias.roles import per_head, per_key, per_query
from sizegen._bias.term import Term
from sizegen._formula import Program, Value, axes_of, bound

_ROLES = {"query": per_query(heads=True), "key": per_key(heads=True), "head": per_head("")}


def term_of(value: Value, changes_score: bool = False) -> Term:
    """A bool value hides pairs. A float is added to the score, unless it takes the score's place."""
    program, roles, operands, numbers = bound(value)
    number_types: Any = tuple([(name, type(number)) for name, number in numbers.items()])
    return Term(_kind(program, tuple(roles.items()), number_types, changes_score), operands, numbers)


@functools.cache
def _kind(
    program: Program, roles: tuple[Any, ...], number_types: tuple[Any, ...], changes_score: bool
) -> type[Encoding]:
    digest = hashlib.sha256(repr((program, changes_score)).encode()).hexdigest()[:16]

    class Function(Encoding, name=f"function_{digest}"):
        _roles: ClassVar = {name: _ROLES[role] for name, role in roles}
        _number_types: ClassVar = dict(number_types)
        _program = program
        _changes_score = changes_score
        _decays = program[-1].dtype != "bool" and not changes_score and len(axes_of(program)) > 0

    return Function
