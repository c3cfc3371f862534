"""`sizegen length ...`: how long training inputs must be."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option, Typer

from sizegen._cli.options import Json, grouped
from sizegen._cli.output import say, show_json
from sizegen._messages import counted

if TYPE_CHECKING:
    from automata.fa.dfa import DFA

    from sizegen.theory.languages import (
        Comparison,
        DFAs,
        Limits,
        OneLayer,
        Program,
        ProgramTransformer,
        TwoLayer,
    )

length = Typer(name="length", help="How long training inputs must be.", rich_markup_mode=None)

_LANGUAGE = "regex:..., crasp:... or cfg:..."
_CLASSES = "dfa, one-layer or two-layer."

Language = Annotated[str, Argument(metavar="LANGUAGE", help=_LANGUAGE)]
Alphabet = Annotated[str, Option(metavar="LETTERS", help="The letters that words are made of.")]
MaxLength = Annotated[int | None, Option(metavar="N", help="A search stops at words of this length.")]


@dataclass(frozen=True)
class Search:
    """Its defaults are those of `Limits`, which is too slow to import for --help."""

    seconds: Annotated[float, Option(metavar="X", help="A search stops after this long.")] = 10.0
    max_states: Annotated[int, Option(metavar="N", help="A search stops at this many states.")] = 500_000

    def limits(self) -> "Limits":
        from sizegen.theory.languages import Limits

        return Limits(self.seconds, self.max_states)


@dataclass(frozen=True)
class ClassSize:
    states: Annotated[int | None, Option(metavar="N", help="The most states of a DFA.")] = None
    precision: Annotated[int | None, Option(metavar="T", help="The largest integer in a program.")] = None
    heads: Annotated[
        int | None, Option(metavar="K", help="The most heads of a two-layer program.  [default: 1]")
    ] = None

    def build(self, kind: str, alphabet: str) -> "DFAs | OneLayer | TwoLayer":
        from sizegen.theory import languages

        takes = {"dfa": ["states"], "one-layer": ["precision"], "two-layer": ["precision", "heads"]}
        if kind not in takes:
            raise ValueError(f"the class must be one of {', '.join(takes)}, got {kind!r}")
        for option, value in vars(self).items():
            if value is not None and option not in takes[kind]:
                raise ValueError(f"--{option} does not apply to {kind}")
        if kind == "dfa":
            return languages.DFAs(self.states, alphabet)
        if self.precision is None:
            raise ValueError(f"{kind} needs --precision")
        if kind == "one-layer":
            return languages.OneLayer(self.precision, alphabet)
        return languages.TwoLayer(self.precision, 1 if self.heads is None else self.heads, alphabet)


@length.command()
@grouped
def compare(
    *,
    first: Annotated[str, Argument(metavar="A", help=_LANGUAGE)],
    second: Annotated[str, Argument(metavar="B", help=_LANGUAGE)],
    alphabet: Alphabet = "ab",
    max_length: MaxLength = None,
    search: Search,
    json: Json = False,
) -> None:
    """Find a shortest word that tells two languages apart."""
    from sizegen.theory import languages

    limits = search.limits()
    found = languages.compare(first, second, alphabet, max_length=max_length, limits=limits)
    _show(json, found._asdict(), _verdict(found, "A", "B"))


@length.command()
@grouped
def identify(
    *,
    language: Language,
    alphabet: Alphabet = "ab",
    search: Search,
    json: Json = False,
) -> None:
    """Find the training length that identifies a language."""
    from sizegen.theory import languages

    found = languages.identify(language, alphabet, limits=search.limits())
    _show(
        json,
        found._asdict(),
        f"The labels of all words up to length {found.length:,} identify it; no shorter length does.",
        f"States of its minimal DFA: {found.states:,}. The bound 2n - 2 is {found.bound:,}.",
    )


@length.command()
@grouped
def learn(
    *,
    language: Language,
    up_to: Annotated[int, Option("--length", metavar="N", help="Train on all words up to this length.")],
    kind: Annotated[str, Option("--class", metavar="CLASS", help=_CLASSES)] = "dfa",
    size: ClassSize,
    alphabet: Alphabet = "ab",
    search: Search,
    json: Json = False,
) -> None:
    """Learn a language with the Minimum-Complexity Interpolator."""
    from sizegen.theory import languages

    limits = search.limits()
    learned = size.build(kind, alphabet).interpolate(language, up_to, limits=limits)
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
@grouped
def complexity(
    *,
    kind: Annotated[str, Argument(metavar="CLASS", help=_CLASSES)],
    size: ClassSize,
    alphabet: Alphabet = "ab",
    search: Search,
    json: Json = False,
) -> None:
    """Find the length that tells a class's languages apart."""
    if kind == "dfa" and size.states is None:
        raise ValueError("dfa needs --states")
    limits = search.limits()
    found = size.build(kind, alphabet).length_complexity(limits=limits)
    some, why = ("", "") if found.exact else ("at least ", f" ({found.reason})")
    _show(
        json,
        found._asdict(),
        f"Length complexity: {some}{found.length:,}. Languages: {some}{found.languages:,}{why}.",
        f"The paper's bound: {found.bound}" + ("." if kind == "dfa" else ", a scaling index only."),
    )


@length.command()
@grouped
def program(
    *,
    text: Annotated[str, Argument(metavar="PROGRAM", help="C-RASP, such as '#a == #b'.")],
    words: Annotated[list[str] | None, Argument(metavar="[WORD]...", help="Words to run it on.")] = None,
    temporal: Annotated[bool, Option("--temporal", help="Translate it to past temporal logic.")] = False,
    dfa: Annotated[bool, Option("--dfa", help="Translate it to a minimal DFA.")] = False,
    transformer: Annotated[
        bool, Option("--transformer", help="Compile it to a transformer, and run the words on that too.")
    ] = False,
    bits: Annotated[
        int | None, Option(metavar="P", help="The same, with attention rounded to P bits after the point.")
    ] = None,
    alphabet: Alphabet = "ab",
    search: Search,
    json: Json = False,
) -> None:
    """Measure, run and translate a C-RASP program."""
    from sizegen.theory import languages

    parsed, limits = languages.Program(text.removeprefix("crasp:")), search.limits()
    facts, lines = _measures(parsed)
    facts["accepts"] = dict(zip(words or [], parsed.evaluate(words or []).tolist(), strict=True))
    lines += [f"{word!r}: {'accepted' if yes else 'rejected'}" for word, yes in facts["accepts"].items()]
    if temporal:
        facts["temporal"] = parsed.to_temporal(limits=limits)
        lines += facts["temporal"].splitlines()
    if dfa:
        facts["dfa"], table = _dfa(languages.to_dfa(parsed, alphabet, limits=limits), alphabet)
        lines += table
    if transformer or bits is not None:
        facts["transformer"], told = _transformer(parsed.to_transformer(precision=bits), facts["accepts"])
        lines += told
    _show(json, facts, *lines)


@length.command()
@grouped
def diophantine(
    *,
    equation: Annotated[str, Argument(metavar="EQUATION", help="Such as 'x*y = x + y + 1'.")],
    max_length: MaxLength = None,
    search: Search,
    json: Json = False,
) -> None:
    """Solve an equation by encoding it as a C-RASP program."""
    from sizegen.theory import languages

    encoded, limits = languages.diophantine_program(equation), search.limits()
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


def _transformer(model: "ProgramTransformer", right: dict[str, bool]) -> tuple[dict[str, Any], list[str]]:
    """As JSON and as lines. `right` has the program's own answers."""
    facts: dict[str, Any] = {
        "layers": len(model.layers),
        "width": model.embedding.embedding_dim,
        "exact_below": model.exact_below,
        "accepts": dict(zip(right, model.accepts(list(right)), strict=True)),
    }
    reach = "at every length" if model.exact_below is None else f"below length {model.exact_below:,}"
    lines = [
        f"A transformer of {counted(facts['layers'], 'layer')} and width {facts['width']}, exact {reach}."
    ]
    for word, yes in facts["accepts"].items():
        lines.append(
            f"{word!r}: {'accepted' if yes else 'rejected'} by it{'' if yes == right[word] else ', wrongly'}"
        )
    return facts, lines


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
        show_json(facts)
    else:
        for line in lines:
            say(line)
