import random

import pytest
import torch
from language_oracles import random_program, words

from sizegen.theory.languages import LimitError, Program, diophantine_program


def verdicts_on_prefixes(model, word):
    with torch.no_grad():
        return model(model.encode(word)).tolist()


def is_balanced(word):
    while "ab" in word:
        word = word.replace("ab", "")
    return not word


@pytest.mark.parametrize(
    ("text", "holds"),
    [("#(#b > #a) == 0 and #a == #b", is_balanced), ("once(b and before(a)) and #b < 5", None)],
    ids=["dyck", "positive"],
)
def test_every_word_to_length_12(text, holds):
    program, every = Program(text), words(12)
    expected = list(map(holds, every)) if holds else program.evaluate(every).tolist()
    assert program.to_transformer().accepts(every) == expected and any(expected)


@pytest.mark.parametrize("seed", range(20))
def test_random_programs_on_every_prefix_of_a_long_word(seed):
    generator = random.Random(seed)
    text, holds = random_program(generator, positive=seed % 2)
    program, word = Program(text), "".join(generator.choices("abc", [5, 5, 1], k=300))
    model, short = program.to_transformer(), words(3, "abc")
    assert model.accepts(short) == [bool(holds(own)) for own in short]
    expected = program.evaluate(word[:n] for n in range(len(word) + 1)).tolist()
    assert verdicts_on_prefixes(model, word) == expected
    if program.is_positive:
        rounded = program.to_transformer(precision=2)
        assert rounded.exact_below is None and verdicts_on_prefixes(rounded, word) == expected


def test_a_transformer_solves_an_equation():
    program = diophantine_program("x*x = 4")
    word = "xx" + "AABCCD" * 2
    assert program.to_transformer().accepts([word, word[:-1], "x" + word]) == [True, False, False]


@pytest.mark.parametrize("bits", [0, 2, 5, 8])
def test_rounding_first_breaks_equal_counts_at_the_predicted_length(bits):
    word, length = "ab" * 2**bits * 2, 2 ** (bits + 1)
    model = Program("#a == #b").to_transformer(precision=bits)
    wrong = [n for n, said in enumerate(verdicts_on_prefixes(model, word)) if said != (n % 2 == 0)]
    assert wrong[0] == length == model.exact_below


def test_a_positive_program_is_intact_just_while_its_threshold_fits():
    for bound, intact in ((7, True), (8, False)):
        model = Program(f"#a >= {bound}").to_transformer(precision=2)
        assert (model.exact_below is None) == model.accepts(["b" * 500 + "a" * bound])[0] == intact


def test_compiling_draws_no_random_numbers_and_has_limits():
    state = torch.get_rng_state()
    model = Program("false or true").to_transformer()
    assert model.accepts(["", "z"]) == [True, True] and torch.equal(state, torch.get_rng_state())
    with pytest.raises(LimitError, match="add up to"):
        Program(f"#a >= {2**60}").to_transformer()
    with pytest.raises(LimitError, match="1,000 subformulas"):
        Program(" or ".join(f"#a >= {n}" for n in range(1, 1001))).to_transformer()
    with pytest.raises(ValueError, match="precision must be at least 0"):
        Program("a").to_transformer(precision=-1)
    with pytest.raises(TypeError, match="list of words"):
        model.accepts("ab")
