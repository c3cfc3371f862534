"""Programs behind the lower bounds: one with only long words, and one that is as hard as a polynomial equation."""

import itertools
import string
from collections import Counter
from collections.abc import Iterable
from typing import Any

from lark import Token, Tree

from sizegen._checks import require_count
from sizegen.theory.languages._formula import MAX_BITS
from sizegen.theory.languages._parsing import Reader
from sizegen.theory.languages._program import Program

MAX_PRODUCTS = 12
MAX_EXPONENT = 64
_MAX_MONOMIALS = MAX_PRODUCTS + len(string.ascii_lowercase) + 1
_SPARE = string.ascii_uppercase + "ÀÁÂÄÇÈÉÊËÌÍÎÏÑÒÓÔÖÙÚÛÜ"  # four letters for each product

Polynomial = dict[str, int]  # a monomial is its variables in sorted order: 3 x^2 y is {"xxy": 3}


def exponential_program(bits: int) -> Program:
    """`#a == 2^bits`: positive and of size `bits` + 4, yet no word shorter than 2^bits tells it from `false`."""
    require_count("bits", bits, minimum=0, maximum=MAX_BITS - 1)
    return Program(f"#a == {2**bits}")


def diophantine_program(equation: str) -> Program:
    """A program of depth at most 2 with one word for each solution, in natural numbers, of `x*y + 1 = z^2`.

    A variable is a small letter, and its value is that letter's count. Capitals do the multiplications.
    """
    reader = _EquationReader(equation)
    polynomial: Polynomial = reader.read(reader.tree)
    if not reader.variables:
        raise ValueError("the equation has no variable")
    # The word is a block for each variable, then a block for each product; `counter` counts a monomial.
    counter = {variable: variable for variable in sorted(reader.variables)}
    blocks, rules = list(counter), []
    finished: list[str] = []
    products = sorted({monomial[:end] for monomial in polynomial for end in range(2, len(monomial) + 1)})
    if len(products) > MAX_PRODUCTS:
        raise ValueError(f"the equation needs {len(products)} multiplications; the limit is {MAX_PRODUCTS}")
    for index, monomial in enumerate(products):
        # Its block is (fill^u full drain^u empty)^v, so it has u * v fills.
        block = _SPARE[4 * index : 4 * index + 4]
        fill, full, drain, empty = list(block)
        u, v = counter[monomial[:-1]], monomial[-1]
        level, phase = f"#{fill} - #{drain}", f"#{full} - #{empty}"
        ready = "".join(f" and {condition}" for condition in finished[-1:])
        rules += [
            f"{fill} and not ({phase} == 0 and {level} <= #{u} and #{full} < #{v}{ready})",
            f"{full} and not ({phase} == 1 and {level} == #{u} and #{full} <= #{v}{ready})",
            f"{drain} and not ({phase} == 1 and {level} >= 0)",
            f"{empty} and not ({phase} == 0 and {level} == 0)",
        ]
        finished.append(f"#{empty} == #{v}")
        counter[monomial] = fill
        blocks.append(block)
    for index, block in enumerate(blocks[:-1]):
        later = " + ".join(f"#{letter}" for letter in "".join(blocks[index + 1 :]))
        rules.append(f"({' or '.join(block)}) and {later} > 0")
    rules.append(f"not ({' or '.join(''.join(blocks))})")
    terms = [
        f"{weight}*#{counter[monomial]}" if monomial else f"{weight}"
        for monomial, weight in polynomial.items()
    ]
    total = " + ".join(terms).replace("+ -", "- ") or "0"
    broken = "\n    or ".join(rules)
    return Program(f"broken = {broken};\n{' and '.join(['#broken == 0', *finished, f'{total} == 0'])}")


class _EquationReader(Reader):
    grammar = r"""
        start: sum ("=" | "==") sum
        ?sum: product (SIGN product)*
        ?product: factor ("*" factor)*
        ?factor: atom | atom ("^" | "**") NUMBER -> power | SIGN factor -> signed
        ?atom: VARIABLE -> variable | NUMBER -> number | "(" sum ")"
        SIGN: /[+-]/
        VARIABLE: /[a-z]/
        NUMBER: /[0-9]{1,100}/
        %ignore /\s+/
    """

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.variables: set[str] = set()

    def start(self, left: Tree, right: Tree) -> Polynomial:
        return self.sum(left, "-", right)

    def variable(self, token: Token) -> Polynomial:
        self.variables.add(token.value)
        return {token.value: 1}

    def number(self, token: Token) -> Polynomial:
        return {"": int(token)}

    def signed(self, sign: str, part: Tree) -> Polynomial:
        return {monomial: -weight if sign == "-" else weight for monomial, weight in self.read(part).items()}

    def sum(self, first: Tree, *rest: Any) -> Polynomial:
        total = Counter(self.read(first))
        for sign, part in zip(rest[::2], rest[1::2], strict=True):
            total.update(self.signed(sign, part))
        return self._limited(total, first)

    def product(self, *parts: Tree) -> Polynomial:
        return self._multiply(map(self.read, parts), parts[0])

    def power(self, base: Tree, exponent: Token) -> Polynomial:
        if int(exponent) > MAX_EXPONENT:
            raise self.fault(f"an exponent passes the limit of {MAX_EXPONENT}", exponent)
        return self._multiply([self.read(base)] * int(exponent), exponent)

    def _multiply(self, factors: Iterable[Polynomial], place: Tree | Token) -> Polynomial:
        result = {"": 1}
        for factor in factors:
            total: Counter[str] = Counter()
            for (left, a), (right, b) in itertools.product(result.items(), factor.items()):
                total["".join(sorted(left + right))] += a * b
            result = self._limited(total, place)
        return result

    def _limited(self, total: Polynomial, place: Tree | Token) -> Polynomial:
        total = {monomial: weight for monomial, weight in total.items() if weight}
        if len(total) > _MAX_MONOMIALS or any(len(monomial) > MAX_PRODUCTS + 1 for monomial in total):
            raise self.fault(f"the equation needs more than {MAX_PRODUCTS} multiplications", place)
        if any(weight.bit_length() > MAX_BITS for weight in total.values()):
            raise self.fault(f"a number passes the limit of {MAX_BITS} bits", place)
        return total
