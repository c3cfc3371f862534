"""The speed of the formal-language tools."""

import numpy as np
import pytest

from sizegen.theory.languages import DFAs, Limits, Program, compare, identify

PATIENT = Limits(seconds=600)


@pytest.mark.parametrize(
    ("first", "second", "witness"),
    [
        pytest.param("(a|b)*a(a|b){9}", "(a*b*)*a[ab]{9}", None, id="1024-states-equal"),
        pytest.param("(b*(ab*){1000})*|b*", "b*((ab*){1000})*", None, id="1000-state-counters"),
        pytest.param("a{998}(a{1000})*", "a{998}", "a" * 1998, id="1000-states-longest-witness"),
    ],
)
def test_compare_regular_expressions(timed, report, first, second, witness):
    def run():
        return compare(f"regex:{first}", f"regex:{second}", limits=PATIENT)

    assert run()[:2] == ("equivalent" if witness is None else "different", witness)
    report("seconds", timed(run), at_most=5)


def test_identify(timed, report):
    def run():
        return identify("regex:a{998}", "a", limits=PATIENT)

    assert run() == (1998, 1000, 1998)
    report("seconds", timed(run))


@pytest.mark.parametrize(("count", "length"), [(1, 10**6), (1000, 1000), (10**5, 10)])
def test_evaluate_a_million_letters(timed, report, count, length):
    steps = np.random.default_rng(0).choice([1, -1], size=(count, length))
    words = [bytes(row).decode() for row in np.where(steps > 0, ord("a"), ord("b")).astype(np.uint8)]
    dyck, heights = Program("#(#b > #a) == 0 and #a == #b"), steps.cumsum(1)
    assert np.array_equal(dyck.evaluate(words), (heights.min(1) >= 0) & (heights[:, -1] == 0))
    report("seconds", timed(lambda: dyck.evaluate(words)), at_most=1)


def test_all_binary_dfas_of_four_states(timed, report):
    assert DFAs(4).length_complexity(limits=PATIENT)[:2] == (6, 57068)
    report("seconds", timed(lambda: DFAs(4).length_complexity(limits=PATIENT), rounds=3))
