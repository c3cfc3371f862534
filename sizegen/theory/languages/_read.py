"""Every way to give a language, turned into a machine or a minimal DFA."""

from collections.abc import Callable

from automata.fa.dfa import DFA

from sizegen.theory.languages._grammar import Grammar
from sizegen.theory.languages._limits import DEFAULT_LIMITS, Budget, LimitError, Limits
from sizegen.theory.languages._machine import Language, Machine, check_alphabet, explore, outside
from sizegen.theory.languages._program import Program
from sizegen.theory.languages._regex import Regex

AnyLanguage = str | Language | DFA | Callable[[str], bool]

_PREFIXES: dict[str, Callable[[str], Language]] = {"regex": Regex, "crasp": Program, "cfg": Grammar}


def machine_of(language: AnyLanguage, alphabet: str, budget: Budget) -> Machine:
    check_alphabet(alphabet)
    if isinstance(language, str):
        prefix, colon, text = language.partition(":")
        if not colon or prefix not in _PREFIXES:
            raise ValueError(f"a language starts with regex:, crasp: or cfg:, but got {language[:40]!r}")
        language = _PREFIXES[prefix](text)
    if isinstance(language, Language):
        return language._machine(alphabet, budget)
    if isinstance(language, DFA):
        if strangers := language.input_symbols - set(alphabet):
            raise ValueError(outside(min(strangers), alphabet))
        moves, final = language.transitions, language.final_states
        return Machine(
            language.initial_state, lambda state, a: moves.get(state, {}).get(a), final.__contains__
        )
    if callable(language):
        return Machine("", str.__add__, lambda word: bool(language(word)), "a function can only be sampled")
    raise TypeError(f"expected a language, a DFA or a function of a word, got {type(language).__name__}")


def to_dfa(language: AnyLanguage, alphabet: str = "ab", *, limits: Limits = DEFAULT_LIMITS) -> DFA:
    """The minimal complete DFA, of automata-lib. Regular expressions and positive programs always have one."""
    return minimal_dfa(language, alphabet, Budget(limits))


def minimal_dfa(language: AnyLanguage, alphabet: str, budget: Budget) -> DFA:
    machine = machine_of(language, alphabet, budget)
    try:
        dfa = explore(machine, alphabet, budget).to_dfa(alphabet).minify()
    except LimitError as error:
        if machine.undecidable:
            error.add_note("the language may not be regular")
        raise
    # Explored again, to number its states in order.
    return explore(machine_of(dfa, alphabet, budget), alphabet, budget).to_dfa(alphabet)
