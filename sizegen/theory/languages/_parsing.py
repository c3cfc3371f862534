"""Parsing with Lark: limits on size and nesting, and one-line errors that point at the place."""

import functools
from collections.abc import Callable
from typing import Any

from lark import Lark, Token, Tree, UnexpectedCharacters, UnexpectedToken

MAX_CHARACTERS = 100_000
MAX_NESTING = 100  # levels of the syntax tree, which keeps its readers within Python's recursion limit
_CONTEXT = 24


class ParseError(ValueError):
    """A fault in a text, at index `position`."""

    def __init__(self, problem: str, text: str, position: int) -> None:
        super().__init__(problem, text, position)
        self.position = position

    def __str__(self) -> str:
        problem, text, position = self.args
        line, column = text.count("\n", 0, position) + 1, position - text.rfind("\n", 0, position)
        place = f"line {line}, column {column}" if "\n" in text else f"column {column}"
        excerpt = (
            f"{text[max(0, position - _CONTEXT) : position]}<HERE>{text[position : position + _CONTEXT]}"
        )
        return f"{problem} at {place}: {' '.join(excerpt.splitlines())}"


class Reader:
    """Parses a text. `read` hands each node's children to the subclass's method of that node's name."""

    grammar: str
    lexer = "contextual"

    def __init__(self, text: str) -> None:
        if not isinstance(text, str):
            raise TypeError(f"expected a string, got {type(text).__name__}")
        if len(text) > MAX_CHARACTERS:
            raise ValueError(f"the text has {len(text):,} characters; the limit is {MAX_CHARACTERS:,}")
        self.text = text
        parsed = self._parse()
        if isinstance(parsed, ParseError):
            raise parsed
        self.tree = parsed
        level = [self.tree]
        for _ in range(MAX_NESTING):
            level = [child for node in level for child in node.children if isinstance(child, Tree)]
        if level:
            raise self.fault(f"nested more than {MAX_NESTING} levels deep", level[0])

    def _parse(self) -> Tree | ParseError:
        """A fault is returned: raised here, it would keep Lark's error, which Dask cannot pickle with it."""
        try:
            return _parser(self.grammar, self.lexer).parse(self.text)
        except UnexpectedCharacters as error:
            return ParseError(f"unexpected {error.char!r}", self.text, error.pos_in_stream or 0)
        except UnexpectedToken as error:
            if error.token.type == "$END":
                return ParseError("unexpected end", self.text, len(self.text))
            return self.fault(f"unexpected {error.token.value!r}", error.token)

    def read(self, node: Tree) -> Any:
        method: Callable[..., Any] = getattr(self, node.data)
        return method(*node.children)

    def fault(self, problem: str, place: Tree | Token) -> ParseError:
        position = getattr(place.meta, "start_pos", 0) if isinstance(place, Tree) else place.start_pos
        return ParseError(problem, self.text, position or 0)


@functools.cache
def _parser(grammar: str, lexer: str) -> Lark:
    return Lark(grammar, parser="lalr", lexer=lexer, propagate_positions=True)
