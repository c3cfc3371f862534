"""A call that uses every built-in encoding, its answer from the dense oracle, and a record of the ops that run."""

import contextlib

import dense_oracle as oracle
import torch

import sizegen
from sizegen import rpe

HEADS = 2
ENCODINGS = {
    "distance": lambda tensors, graphs: rpe.Distance(**tensors),
    "radial": lambda tensors, graphs: rpe.Radial(**tensors, cutoff=0.9),
    "low_rank": lambda tensors, graphs: rpe.LowRank(**tensors),
    "offset": lambda tensors, graphs: rpe.Offset(**tensors),
    "shortest_path": lambda tensors, graphs: rpe.ShortestPath(graphs["shortest_path"], **tensors),
    "random_walk": lambda tensors, graphs: rpe.RandomWalk(graphs["random_walk"], **tensors, steps=(3, 1)),
}


def attend(features, tensors, graphs, **options):
    """Makes and sums the encodings, as a model's forward pass would."""
    bias = sum(ENCODINGS[name](own, graphs) for name, own in tensors.items()) if tensors else None
    return sizegen.attention(*features, bias=bias, **options)


class Scene:
    """`function(*scene.arguments, **scene.options)` should give what `scene.check` expects."""

    def __init__(self, tokens, device="cpu", names=ENCODINGS, *, segments=0, weighted=False, pool=None):
        bounds = (
            [0, *torch.randint(tokens, (segments - 1,)).sort().values.tolist(), tokens] if segments else None
        )
        self.encodings, tensors, graphs = {}, {}, {}
        for name in names:
            of_graph = name in ("shortest_path", "random_walk")
            encoding = getattr(oracle, name)(
                HEADS, tokens, tokens, **({"bounds": bounds} if of_graph else {})
            )
            self.encodings[name] = encoding
            tensors[name] = {key: x.to(device).requires_grad_() for key, x in encoding.tensors.items()}
            if of_graph:
                graphs[name] = encoding.make(**tensors[name]).graph
        features = [x.to(device).requires_grad_() for x in oracle.features((), HEADS, tokens, tokens)]
        self.arguments = (features, tensors, graphs)
        self.leaves = [*features, *(x for own in tensors.values() for x in own.values())]
        self.options = {
            "weights": (torch.rand(tokens) - 0.2).relu().to(device) if weighted else None,
            "ptr": torch.tensor(bounds, device=device) if segments else None,
            "pool": pool,
        }

    def expected(self, round_features_to=torch.float32):
        features, tensors, _ = self.arguments
        q, k, v = (x.cpu().double() + (x.to(round_features_to) - x).detach().cpu() for x in features)
        bias = sum(
            encoding.dense(**{key: x.cpu().double() for key, x in tensors[name].items()})
            for name, encoding in self.encodings.items()
        )
        options = {key: x.cpu() if torch.is_tensor(x) else x for key, x in self.options.items()}
        return oracle.dense_attention(
            q, k, v, mask=None, bias=bias, is_causal=False, scale=None, keep=1, **options
        )

    def check(self, output):
        """The output and, if it has a graph, every gradient."""
        expected = self.expected(output.dtype)
        pairs = [(output, expected)]
        if output.requires_grad:
            upstream = torch.randn(output.shape).to(output.dtype)
            gradients = (torch.autograd.grad(x, self.leaves, upstream.to(x)) for x in pairs[0])
            pairs += zip(*gradients, strict=True)
        for ours, theirs in pairs:
            assert_near(ours, theirs, output.dtype)


def assert_near(result, expected, dtype=torch.float32):
    """Within the rounding that sums of about a hundred terms in float32, or a few roundings to `dtype`, allow."""
    assert result.shape == expected.shape
    tolerance = max(100 * torch.finfo(torch.float32).eps, 8 * torch.finfo(dtype).eps)
    if expected.numel():
        error = (result.cpu().double() - expected.cpu()).abs().max()
        assert error <= tolerance * expected.abs().max().clamp(min=1).cpu()


@contextlib.contextmanager
def ops_run():
    """Yields a set that holds, after the block, the names of the ops that ran in it."""
    names = set()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        yield names
    names.update(event.name for event in profile.events())
