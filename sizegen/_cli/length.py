"""`sizegen length ...`: how long training inputs must be."""

from json import dumps
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option, Typer

from sizegen._cli import options
from sizegen._cli.output import say

if TYPE_CHECKING:
    from automata.fa.dfa import DFA

    from sizegen.experiments import Result
    from sizegen.theory.languages import Comparison, DFAs, OneLayer, Program, TwoLayer

length = Typer(name="length", help="How long training inputs must be.", rich_markup_mode=None)

_LANGUAGE = "regex:..., crasp:... or cfg:..."
_CLASSES = "dfa, one-layer or two-layer."
_SECONDS, _STATES = 10.0, 500_000  # those of `Limits`, which is too slow to import for --help

Language = Annotated[str, Argument(metavar="LANGUAGE", help=_LANGUAGE)]
Alphabet = Annotated[str, Option(metavar="LETTERS", help="The letters that words are made of.")]
Seconds = Annotated[float, Option(help="A search stops after this long.")]
MaxStates = Annotated[int, Option(metavar="N", help="A search stops after storing this many states.")]
MaxLength = Annotated[int | None, Option(metavar="N", help="A search stops at words of this length.")]
States = Annotated[int | None, Option(metavar="N", help="The most states of a DFA.")]
Precision = Annotated[int | None, Option(metavar="T", help="The largest integer in a C-RASP program.")]
Heads = Annotated[
    int | None, Option(metavar="K", help="The most heads of a two-layer program.  [default: 1]")
]


@length.command()
def compare(
    first: Annotated[str, Argument(metavar="A", help=_LANGUAGE)],
    second: Annotated[str, Argument(metavar="B", help=_LANGUAGE)],
    alphabet: Alphabet = "ab",
    max_length: MaxLength = None,
    seconds: Seconds = _SECONDS,
    max_states: MaxStates = _STATES,
    json: options.Json = False,
) -> None:
    """Find a shortest word that tells two languages apart."""
    from sizegen.theory import languages

    limits = languages.Limits(seconds, max_states)
    found = languages.compare(first, second, alphabet, max_length=max_length, limits=limits)
    _show(json, found._asdict(), _verdict(found, "A", "B"))


@length.command()
def identify(
    language: Language,
    alphabet: Alphabet = "ab",
    seconds: Seconds = _SECONDS,
    max_states: MaxStates = _STATES,
    json: options.Json = False,
) -> None:
    """Find the training length that identifies a regular language."""
    from sizegen.theory import languages

    found = languages.identify(language, alphabet, limits=languages.Limits(seconds, max_states))
    _show(
        json,
        found._asdict(),
        f"The labels of all words up to length {found.length:,} identify it; no shorter length does.",
        f"States of its minimal DFA: {found.states:,}. The bound 2n - 2 is {found.bound:,}.",
    )


@length.command()
def learn(
    language: Language,
    up_to: Annotated[int, Option("--length", metavar="N", help="Train on all words up to this length.")],
    kind: Annotated[str, Option("--class", metavar="CLASS", help=_CLASSES)] = "dfa",
    states: States = None,
    precision: Precision = None,
    heads: Heads = None,
    alphabet: Alphabet = "ab",
    seconds: Seconds = _SECONDS,
    max_states: MaxStates = _STATES,
    json: options.Json = False,
) -> None:
    """Run the Minimum-Complexity Interpolator, and test what it learns."""
    from sizegen.theory import languages

    limits = languages.Limits(seconds, max_states)
    learned = _class(kind, states, precision, heads, alphabet).interpolate(language, up_to, limits=limits)
    if learned is None:
        return _show(json, {"learned": None}, "No member of the class fits the labels.")
    found = languages.compare(language, learned, alphabet, empty_word=kind == "dfa", limits=limits)
    if isinstance(learned, languages.Program):
        shown: Any = learned.text
        lines = [learned.text]
    else:
        shown, lines = _dfa(learned, alphabet)
    verdict = _verdict(found, "the target", "what was learned")
    return _show(json, {"learned": shown, **found._asdict()}, *lines, verdict)


@length.command()
def complexity(
    kind: Annotated[str, Argument(metavar="CLASS", help=_CLASSES)],
    states: States = None,
    precision: Precision = None,
    heads: Heads = None,
    alphabet: Alphabet = "ab",
    seconds: Seconds = _SECONDS,
    max_states: MaxStates = _STATES,
    json: options.Json = False,
) -> None:
    """Compute the length that tells all of a class's languages apart."""
    from sizegen.theory import languages

    if kind == "dfa" and states is None:
        raise ValueError("dfa needs --states")
    limits = languages.Limits(seconds, max_states)
    found = _class(kind, states, precision, heads, alphabet).length_complexity(limits=limits)
    some, why = ("", "") if found.exact else ("at least ", f" ({found.reason})")
    _show(
        json,
        found._asdict(),
        f"Length complexity: {some}{found.length:,}. Languages: {some}{found.languages:,}{why}.",
        f"The paper's bound: {found.bound}" + ("." if kind == "dfa" else ", a scaling index only."),
    )


@length.command()
def program(
    text: Annotated[str, Argument(metavar="PROGRAM", help="C-RASP, such as '#a == #b'.")],
    words: Annotated[list[str] | None, Argument(metavar="[WORD]...", help="Words to run it on.")] = None,
    temporal: Annotated[bool, Option("--temporal", help="Translate it to past temporal logic.")] = False,
    dfa: Annotated[bool, Option("--dfa", help="Translate it to a minimal DFA.")] = False,
    alphabet: Alphabet = "ab",
    seconds: Seconds = _SECONDS,
    max_states: MaxStates = _STATES,
    json: options.Json = False,
) -> None:
    """Measure, run and translate a C-RASP program."""
    from sizegen.theory import languages

    parsed, limits = languages.Program(text.removeprefix("crasp:")), languages.Limits(seconds, max_states)
    facts, lines = _measures(parsed)
    facts["accepts"] = dict(zip(words or [], parsed.evaluate(words or []).tolist(), strict=True))
    lines += [f"{word!r}: {'accepted' if yes else 'rejected'}" for word, yes in facts["accepts"].items()]
    if temporal:
        facts["temporal"] = parsed.to_temporal(limits=limits)
        lines += facts["temporal"].splitlines()
    if dfa:
        facts["dfa"], table = _dfa(languages.to_dfa(parsed, alphabet, limits=limits), alphabet)
        lines += table
    _show(json, facts, *lines)


@length.command()
def diophantine(
    equation: Annotated[str, Argument(metavar="EQUATION", help="Such as 'x*y = x + y + 1'.")],
    max_length: MaxLength = None,
    seconds: Seconds = _SECONDS,
    max_states: MaxStates = _STATES,
    json: options.Json = False,
) -> None:
    """Encode an equation as a C-RASP program, and search for a word."""
    from sizegen.theory import languages

    encoded, limits = languages.diophantine_program(equation), languages.Limits(seconds, max_states)
    found = languages.compare(encoded, "crasp:false", encoded.letters, max_length=max_length, limits=limits)
    facts, lines = _measures(encoded)
    facts |= {"program": encoded.text, "alphabet": encoded.letters, "solution": None, **found._asdict()}
    if found.witness is not None:
        facts["solution"] = {name: found.witness.count(name) for name in encoded.letters if name.islower()}
        values = ", ".join(f"{name} = {value}" for name, value in facts["solution"].items())
        lines.append(f"Solution: {values}, from the word {found.witness!r}.")
    else:
        lines.append("There is no solution." if found.verdict == "equivalent" else _verdict(found, "", ""))
    _show(json, facts, *encoded.text.splitlines(), *lines)


@length.command()
@options.experiment
def plateau(
    run: options.Run,
    task: Annotated[str, Argument(metavar="[TASK]", help="simple, modp or kgram.")] = "simple",
    difficulties: Annotated[
        str | None, Option(metavar="D,D,...", help="The task's omega, p or k.  [default: 2,4,8; kgram 1,2,3]")
    ] = None,
    sizes: Annotated[
        str | None, Option(metavar="N,N,...", help="Training lengths.  [default: 8,16,32,64]")
    ] = None,
    test_length: Annotated[int, Option(metavar="N", help="The longest test length.")] = 2048,
    runs: options.Runs = 2,
    train_steps: Annotated[int, Option(metavar="N", help="Optimiser steps for each model.")] = 800,
) -> "Result":
    """Train on short sequences, and measure the loss on long ones."""
    from sizegen import experiments

    return experiments.plateau(
        task,
        difficulties=options.integers("--difficulties", difficulties),
        sizes=options.integers("--sizes", sizes),
        test_length=test_length,
        runs=runs,
        train_steps=train_steps,
        **run.options(),
    )


def _class(
    kind: str, states: int | None, precision: int | None, heads: int | None, alphabet: str
) -> "DFAs | OneLayer | TwoLayer":
    from sizegen.theory import languages

    takes = {"dfa": ["--states"], "one-layer": ["--precision"], "two-layer": ["--precision", "--heads"]}
    if kind not in takes:
        raise ValueError(f"the class must be one of {', '.join(takes)}, got {kind!r}")
    for option, value in {"--states": states, "--precision": precision, "--heads": heads}.items():
        if value is not None and option not in takes[kind]:
            raise ValueError(f"{option} does not apply to {kind}")
    if kind == "dfa":
        return languages.DFAs(states, alphabet)
    if precision is None:
        raise ValueError(f"{kind} needs --precision")
    if kind == "one-layer":
        return languages.OneLayer(precision, alphabet)
    return languages.TwoLayer(precision, 1 if heads is None else heads, alphabet)


def _verdict(found: "Comparison", first: str, second: str) -> str:
    if found.witness is not None:
        holder = first if found.accepted_by == "first" else second
        return f"Different: only {holder} has {found.witness!r}, a shortest witness (length {len(found.witness):,})."
    if found.verdict == "equivalent":
        return "Equivalent."
    reach = "" if found.agree_up_to is None else f"no witness up to length {found.agree_up_to:,}; "
    return f"Unknown: {reach}{found.reason}."


def _measures(parsed: "Program") -> tuple[dict[str, Any], list[str]]:
    bound = parsed.length_bound
    facts = {
        "size": parsed.size,
        "depth": parsed.depth,
        "positive": parsed.is_positive,
        "length_bound": bound,
    }
    fragment = "not positive" if bound is None else f"positive; a shortest word has length at most {bound:,}"
    return facts, [f"Size {parsed.size:,}, depth {parsed.depth}, {fragment}."]


def _dfa(dfa: "DFA", alphabet: str) -> tuple[dict[str, Any], list[str]]:
    """As JSON and as lines. Its states are numbered from the start, 0."""
    moves = [{letter: dfa.transitions[state][letter] for letter in alphabet} for state in sorted(dfa.states)]
    lines = [
        f"State {state}{' (accepting)' * (state in dfa.final_states)}: "
        + ", ".join(f"{letter} -> {target}" for letter, target in row.items())
        for state, row in enumerate(moves)
    ]
    return {"transitions": moves, "accepting": sorted(dfa.final_states)}, lines


def _show(as_json: bool, facts: dict[str, Any], *lines: str) -> None:
    if as_json:
        print(dumps(facts, indent=2))
    else:
        for line in lines:
            say(line)
