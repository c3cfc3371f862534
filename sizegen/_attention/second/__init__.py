"""Second derivatives of the fast back ends, in plain torch over their tile plan. docs/forces.md has the method."""

from sizegen._attention.second.walk import differentiate_backward

__all__ = ["differentiate_backward"]
