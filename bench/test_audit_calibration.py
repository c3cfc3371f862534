"""How often the audit's verdicts are wrong, at its defaults, on models whose behaviour is known."""

from collections import Counter

import pytest
import torch
from audit_models import KNOWN, TARGET_SIZE, TRAIN_SIZE, neighbour_distances
from torch import nn

import sizegen
from sizegen.domains import Torus

SEEDS = range(20)
SAYS_YES = {"converges": True, "constant": True, "transfers": True, "inconclusive": None}
OUTCOMES = ("right", "inconclusive", "false reassurance", "false alarm")


def outcome(verdict, truth):
    said = SAYS_YES.get(verdict, False)
    if said is None:
        return "inconclusive"
    return "right" if said == truth else "false reassurance" if said else "false alarm"


@pytest.fixture(scope="module")
def totals():
    """Outcomes by question and truth, over the models so far."""
    return Counter()


@pytest.mark.parametrize("name", KNOWN)
def test_model(name, totals, report):
    model, converges, transfers, domain, arguments = KNOWN[name]
    sizes = {"train_size": TRAIN_SIZE, "target_size": TARGET_SIZE}
    results = [sizegen.audit(model, domain, seed=seed, **sizes, **arguments or {}) for seed in SEEDS]
    assert not any(result.failures for result in results)
    for question, truth in (("verdict", converges), ("transfer", transfers)):
        verdicts = Counter(getattr(result, question) for result in results)
        for verdict, count in verdicts.most_common():
            report(f"{question}: {verdict}", count)
            if truth is not None:
                totals[question, truth, outcome(verdict, truth)] += count


@pytest.mark.parametrize("question", ["verdict", "transfer"])
def test_rates(question, totals, report):
    yes, no = (sum(totals[question, truth, name] for name in OUTCOMES) for truth in (True, False))
    if not yes or not no:
        pytest.skip("it adds up the runs of test_model")
    report("false reassurance, %", 100 * totals[question, False, "false reassurance"] / no, at_most=5)
    report("false alarms, %", 100 * totals[question, True, "false alarm"] / yes, at_most=5)
    unknown = sum(totals[question, truth, "inconclusive"] for truth in (True, False))
    report("inconclusive, %", 100 * unknown / (yes + no), at_most=25)


TORI = [Torus(tube) for tube in (0.1, 0.2, 0.3)]


class Classifier(nn.Module):
    """Tells the tori apart by the mean of an encoding of one number a point."""

    def __init__(self, describe):
        super().__init__()
        self.describe, self.encode, self.head = describe, nn.Linear(1, 16), nn.Linear(16, len(TORI))

    def forward(self, tokens):
        return self.scores(self.describe(tokens))

    def scores(self, numbers):
        return self.head(self.encode(numbers[..., None]).relu().mean(-2))


def clouds(count, n, generator):
    labels = torch.arange(count) % len(TORI)
    return [TORI[label].sample(n, generator) for label in labels], labels


@pytest.mark.parametrize(
    "describe",
    [lambda t: 10 * t.points[:, 2].abs(), lambda t: 30 * neighbour_distances(t).float()],
    ids=["height", "nearest neighbour"],
)
def test_trained_classifier(describe, report):
    """Trained on 1,024 points, and asked about 100,000."""
    torch.manual_seed(0)
    model, generator = Classifier(describe), torch.Generator().manual_seed(0)
    samples, labels = clouds(48, 1024, generator)
    numbers, optimiser = torch.stack(list(map(describe, samples))), torch.optim.Adam(model.parameters(), 0.05)
    for _ in range(300):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model.scores(numbers), labels).backward()
        optimiser.step()
    for count, n in ((150, 1024), (30, 100_000)):
        samples, labels = clouds(count, n, generator)
        with torch.no_grad():
            right = torch.stack([model(sample).argmax() for sample in samples]) == labels
        report(f"accuracy at {n:,}", float(right.double().mean()))
    result = sizegen.audit(model, TORI, train_size=1024, target_size=100_000, metric="predictions")
    assert not result.failures
    report(
        f"{result.verdict}, {result.transfer}, at {result.first_shift}: share changed",
        result.summary["shift"],
    )
