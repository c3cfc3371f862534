import itertools
import pickle
import re
from random import Random

import pytest
from language_oracles import random_program, temporal_language, words

from sizegen.theory.languages import (
    LimitError,
    Limits,
    ParseError,
    Program,
    compare,
    diophantine_program,
    exponential_program,
    to_dfa,
)

DYCK = "#(#b > #a) == 0 and #a == #b"
WORDS = words(6)


@pytest.mark.parametrize("seed", range(4))
def test_evaluator_and_count_states_follow_the_definition(seed):
    random = Random(seed)
    for _ in range(40):
        text, holds = random_program(random, positive=False, depth=4)
        shuffled = random.sample(WORDS, len(WORDS))
        assert Program(text).evaluate(shuffled).tolist() == list(map(holds, shuffled)), text
        assert compare(Program(text), holds, max_length=6).witness is None, text


@pytest.mark.parametrize("seed", range(4))
def test_program_temporal_formula_and_dfa_have_one_language(seed):
    random = Random(seed)
    for _ in range(30):
        text, holds = random_program(random, positive=True, depth=4)
        program = Program(text)
        assert program.is_positive, text
        formula, dfa = program.to_temporal(), to_dfa(program)
        expected = list(map(holds, WORDS))
        assert list(map(temporal_language(formula), WORDS)) == expected, text
        assert list(map(dfa.accepts_input, WORDS)) == expected, text
        assert compare(Program(formula), dfa).verdict == "equivalent", text
        assert dfa.isempty() or dfa.minimum_word_length() <= program.length_bound, text


def test_dyck():
    def balanced(word):
        while "ab" in word:
            word = word.replace("ab", "")
        return not word

    assert Program(DYCK).evaluate(words(10)).tolist() == list(map(balanced, words(10)))


@pytest.mark.parametrize(
    ("text", "size", "depth", "bound"),
    [
        ("a", 1, 0, 1),
        ("#a >= 5", 6, 1, 6),
        ("7 - 2*#a > #b", 12, 1, 12),
        ("#a == #b", 5, 1, None),
        ("#a + #b >= #b + 1", 10, 1, 2),
        (DYCK, 14, 2, None),
        ("seen = #a > 0; unused = #a > #b; #seen > 1", 13, 2, 4),
    ],
)
def test_measures(text, size, depth, bound):
    program = Program(text)
    assert (program.size, program.depth, program.length_bound) == (size, depth, bound)
    assert program.is_positive == (bound is not None)


def test_digits_quotes_and_named_sums():
    assert Program("#1 > #0 and 0").evaluate(["110", "101", "10", ""]).tolist() == [True, False, False, False]
    depth = Program("open = #'(' - #')';\n#(open < 0) == 0 and open == 0")
    assert depth.evaluate(["(é())", ")(", ""]).tolist() == [True, False, True]
    assert Program("#' ' == 1").evaluate(["", " ", "a b"]).tolist() == [False, True, True]
    assert Program("a").evaluate([]).shape == (0,)
    with pytest.raises(TypeError, match="list of words"):
        Program("a").evaluate("aba")


def test_numbers_past_64_bits_are_exact():
    program = Program(f"{2**70 + 1}*#a > {2**70}*#b")
    assert program.evaluate(["ab", "abb", ""]).tolist() == [True, False, False]
    assert not exponential_program(200)("aaaa")


def test_definitions_are_shared_and_never_recursed_into():
    text = "f0 = a;" + "".join(f"f{i + 1} = f{i} and #f{i} > 0;" for i in range(1500)) + "f1500"
    assert Program(text).depth == 1500
    assert compare(Program(text), "regex:.*a").verdict == "equivalent"


@pytest.mark.parametrize(
    ("marked", "problem"),
    [
        ("#a > @and b", "unexpected 'and'"),
        ("#a @= #b", "unexpected '='"),
        ("(#a > 1@", "unexpected end"),
        ("@", "unexpected end"),
        ("a @& b", "unexpected '&'"),
        ("a and @seen", "seen is not defined"),
        ("a and @#b", "expected a formula"),
        ("#a > @b", "expected a number"),
        ("#a * @#b > 1", "multiplied"),
        ("x = a; @x = b; x", "already in use"),
        ("x = a;\nx or @or", "line 2, column 6"),
        ("#a > @" + "9" * 5000, "512 bits"),
    ],
)
def test_errors_point_at_the_place(marked, problem):
    with pytest.raises(ParseError, match=re.escape(problem)) as caught:
        Program(marked.replace("@", ""))
    assert caught.value.position == marked.index("@")
    assert "\n" not in str(caught.value)
    assert caught.value.__context__ is None  # once Dask is imported, that is pickled too
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_limits_on_programs():
    assert Program("not " * 90 + "a")("a")
    with pytest.raises(ParseError, match="nested more than 100"):
        Program("not " * 5000 + "a")
    with pytest.raises(ValueError, match="limit is 100,000"):
        Program("a or " * 30000 + "a")
    with pytest.raises(LimitError, match="100 states"):
        exponential_program(60).to_temporal(limits=Limits(600, 100))
    with pytest.raises(ValueError, match="only a positive program"):
        Program(DYCK).to_temporal()


@pytest.mark.parametrize("bits", [0, 3, 10])
def test_exponential_family(bits):
    program = exponential_program(bits)
    assert program.size == bits + 4
    assert compare(program, "crasp:false").witness == "a" * 2**bits


@pytest.mark.parametrize(
    ("equation", "holds", "word_length"),
    [
        ("x*y = z", lambda x, y, z: x * y == z, lambda x, y, z: x + y + z + 2 * y * (x + 1)),
        ("x + 2*y = 5 + z", lambda x, y, z: x + 2 * y == 5 + z, lambda x, y, z: x + y + z),
        (
            "x^2*y = -(-z)",
            lambda x, y, z: x * x * y == z,
            lambda x, y, z: x + y + z + 2 * x * (x + 1) + 2 * y * (x * x + 1),
        ),
    ],
)
def test_diophantine_words_are_exactly_the_solutions(equation, holds, word_length):
    program, longest = diophantine_program(equation), 14
    assert program.depth == 2
    # A prefix that breaks a rule can never be accepted, so all others are tried.
    unbroken = Program(program.text.split(";")[0] + "; #broken == 0")
    level, found = [""], []
    for _ in range(longest + 1):
        found += itertools.compress(level, program.evaluate(level))
        level = [word + letter for word in level for letter in program.letters]
        level = list(itertools.compress(level, unbroken.evaluate(level)))
    triples = itertools.product(range(longest + 1), repeat=3)
    expected = [triple for triple in triples if holds(*triple) and word_length(*triple) <= longest]
    assert sorted(tuple(map(word.count, "xyz")) for word in found) == expected


def test_an_equation_without_solutions_stays_unknown():
    program = diophantine_program("x^2 = 2")
    assert compare(program, "crasp:false", program.letters, max_length=60).verdict == "unknown"
    for equation in ("(a+b+c+d+e)^2 = 1", "x^50 = 1"):
        with pytest.raises(ValueError, match="multiplications"):
            diophantine_program(equation)
