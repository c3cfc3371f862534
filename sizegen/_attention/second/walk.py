"""Takes the second derivative of a whole call: block by block, and in each, one group of tiles at a time."""

import contextlib
import functools
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from sizegen._attention import backends, panels, passes, skipping
from sizegen._attention.call import FEATURES, Address, Call
from sizegen._attention.second import dropout, softmax
from sizegen._attention.second.distances import LENGTHS, MOVING, Geometry, Motion, geometry_of
from sizegen._attention.second.sieve import Sieve
from sizegen._attention.second.singularities import ConstantWhereSingular
from sizegen._attention.second.tiles import Tiles, groups
from sizegen._bias import PERIODIC_ROLES, Role, Term
from sizegen._modes import without_autocast

_BY_ROW = FEATURES["query"]


def differentiate_backward(
    backend: str, call: Call, upstream: Tensor, directions: Mapping[Address, Tensor]
) -> list[Tensor]:
    """The gradients of `upstream` and of each of `call.trained`, from those of some results of the backward pass."""
    with without_autocast(call.query.device):
        with torch.enable_grad():
            leaf = upstream.detach().requires_grad_()
            by_row = _by_row(call, leaf)
        with torch.no_grad():
            walk = _Walk(backend, call, by_row, directions)
            if not passes.is_empty(call):
                panels.for_each_block(walk.kernels, call, walk.visit, ("queries",), compressed=False)
        (of_upstream,) = torch.autograd.grad(by_row, leaf, walk.of_upstream)
    return [of_upstream, *(total.to(call.at(address)[1].dtype) for address, total in walk.totals.items())]


def _by_row(call: Call, upstream: Tensor) -> Tensor:
    """The gradient of each row's output, from that of the call's result."""
    upstream = upstream.float()
    if not call.pool:
        return upstream
    if call.segments is None:
        rows = upstream[:, :, None].expand(-1, -1, call.query.shape[2], -1)
    else:
        lengths = torch.from_numpy(call.shape().bounds()[0]).diff().to(upstream.device)
        rows = upstream.repeat_interleave(lengths, 0, output_size=call.query.shape[2]).transpose(0, 1)[None]
    return rows if call.row_weight is None else rows * call.row_weight[:, None, :, None]


class _Walk:
    def __init__(
        self, backend: str, call: Call, upstream: Tensor, directions: Mapping[Address, Tensor]
    ) -> None:
        self.backend, self.kernels, self.call = backend, backends.load(backend), call
        self.upstream = upstream.detach().contiguous()
        self.totals = {address: _zeros(*call.at(address)) for address in call.trained}
        self.of_upstream = torch.zeros_like(self.upstream)
        self.inputs = {address: _laid_out(*call.at(address)) for address in call.addresses()}
        self.directions = {address: _laid_out(call.at(address)[0], x) for address, x in directions.items()}
        self.is_careful = False  # care takes several times as long, so it waits for the first NaN
        # Each group makes a table's whole gradient, which must not cost more than its pairs do.
        self.least_cells = sum(
            x.numel() for address, x in self.totals.items() if call.at(address)[0].per == "head"
        )

        terms = _holding(call.terms, self.inputs)
        cutoffs = [term.kind._cutoff(term) for term in terms]
        # A plan leaves little beside a band.
        self.cutoffs = [(x, geometry_of(x)) for x in cutoffs if x is not None and x.kind._band(x) is None]
        # By term: what makes its distances, and the directions of that. Neither stays among the others.
        self.geometries: dict[int, tuple[Geometry, dict[str, Tensor]]] = {}
        for index, term in enumerate(terms):
            if geometry := geometry_of(term, [known for known, _ in self.geometries.values()]):
                moving = {x: self.directions.pop((index, x)) for x in MOVING if (index, x) in directions}
                self.geometries[index] = geometry, moving
                for name in PERIODIC_ROLES:
                    self.inputs.pop((index, name), None)

    def visit(self, block: Call, start: int, stop: int) -> None:
        if passes.is_empty(block):
            return
        for tiles in groups(skipping.planned(self.kernels, block, by_head=False), self.least_cells):
            self._add(block.terms, tiles._replace(rows=tiles.rows + start), start)

    def _add(self, terms: Sequence[Term], tiles: Tiles, start: int) -> None:
        """`terms` are those of the block that begins at row `start`, where panels stand for graphs."""
        call = self.call
        sieve = Sieve.of(tiles, [self._bias(*cutoff, tiles) for cutoff in self.cutoffs])
        sifted = sieve.tiles(tiles)
        group = self._group(terms, tiles, sieve, sifted, start)
        motions = self._add_distances(group, sifted)
        wanted = [address for address in call.trained if address in self.inputs]
        wanted += [(index, LENGTHS) for index in motions]

        rates = softmax.differentiate(group, wanted)
        if terms and not self.is_careful and not rates.are_finite():
            self.is_careful = True
            rates = softmax.differentiate(group, wanted)

        for index, motion in motions.items():
            if (rate := rates.of_inputs.pop((index, LENGTHS), None)) is not None:
                own = motion.rates(
                    rates.gradients.get((index, LENGTHS)), rate, (index, "cell") in self.totals
                )
                rates.of_inputs.update({(index, x): own[x] for x in own if (index, x) in self.totals})
        for address, rate in rates.of_inputs.items():
            (tiles if address in FEATURES else sifted).add(call.at(address)[0], self.totals[address], rate)
        of_upstream = torch.cat([rates.output, rates.lse], 3) if call.lse else rates.output
        tiles.add(_BY_ROW, self.of_upstream, of_upstream)

    def _bias(self, term: Term, geometry: Geometry | None, tiles: Tiles) -> Tensor:
        if geometry is not None:
            return term.at_distance(geometry.on(tiles).lengths)
        shares = {name: tiles.take(term.kind._roles[name], x) for name, x in term.operands.items()}
        return term._replace(operands=shares).formula(self.call.first_row + tiles.rows, tiles.keys)

    def _group(
        self, terms: Sequence[Term], tiles: Tiles, sieve: Sieve, sifted: Tiles, start: int
    ) -> softmax.Group:
        call = self.call

        def share(address: Address, tensor: Tensor) -> Tensor:
            if isinstance(address, str):
                return _widened(tiles.take(FEATURES[address], tensor, call.query.shape[1]))
            return _widened(sifted.take(call.at(address)[0], tensor))

        def logits(scores: Tensor, operands: Mapping[Address, Tensor]) -> Tensor:
            with ConstantWhereSingular() if self.is_careful else contextlib.nullcontext():
                return sieve.by_tile(_logits(call, terms, sifted, sieve.by_row(scores), operands))

        inputs = {address: share(address, x) for address, x in self.inputs.items()}
        for index, term in enumerate(terms):
            if call.terms[index].kind._panels is not None:
                in_block = sifted._replace(rows=sifted.rows - start)
                listed = term.numbers.get("listed", False)
                for name, role in term.kind._roles.items():
                    inputs[index, name] = in_block.take(role, term.operands[name], listed=listed)
        upstream = tiles.take(_BY_ROW, self.upstream)
        return softmax.Group(
            inputs=inputs,
            directions={address: share(address, x) for address, x in self.directions.items()},
            upstream=upstream[..., :-1] if call.lse else upstream,
            of_lse=upstream[..., -1:] if call.lse else None,
            scale=call.scale,
            sieve=sieve,
            kept=sieve.by_tile(dropout.factors(self.backend, call, sifted)) if call.dropout > 0 else None,
            logits=logits,
            changes_score=bool(terms) and terms[0].kind._changes_score,
        )

    def _add_distances(self, group: softmax.Group, tiles: Tiles) -> dict[int, Motion]:
        """To the group's inputs and directions. Returns the motion of each term whose geometry is trained."""
        separations, motions = functools.cache(lambda geometry: geometry.on(tiles)), {}
        for index, (geometry, directions) in self.geometries.items():
            group.inputs[index, LENGTHS] = separations(geometry).lengths
            if directions or any((index, name) in self.totals for name in MOVING):
                motions[index] = Motion(separations(geometry), directions, tiles)
                if (along := motions[index].lengths) is not None:
                    group.directions[index, LENGTHS] = along
        return motions


def _logits(
    call: Call, terms: Sequence[Term], tiles: Tiles, scores: Tensor, operands: Mapping[Address, Tensor]
) -> Tensor:
    """As the reference makes them, on a group of tiles."""
    rows, keys = call.first_row + tiles.rows, tiles.keys
    logits, visible = scores, tiles.real
    for index, term in enumerate(_holding(terms, operands)):
        if term.kind._is_of_distance:
            logits = logits + term.at_distance(operands[index, LENGTHS]).to(scores.dtype)
        elif term.kind._changes_score:
            logits = term.formula(rows, keys, score=scores).to(scores.dtype).expand_as(scores)
        elif (bias := term.formula(rows, keys)).dtype == torch.bool:
            visible = visible & bias
        else:
            logits = logits + bias.to(scores.dtype)
    if call.log_mass is not None:
        log_mass = call.log_mass[tiles.batch[:, None] % len(call.log_mass), keys][:, None, None]
        logits, visible = logits + log_mass, visible & (log_mass != -torch.inf)
    if call.row_weight is not None:
        weight = call.row_weight[tiles.batch[:, None] % len(call.row_weight), tiles.rows]
        visible = visible & (weight != 0)[:, None, :, None]
    if call.causal:
        visible = visible & (keys[:, None] <= rows[..., None])[:, None]
    return logits if visible.all() else logits.where(visible, -torch.inf)


def _holding(terms: Sequence[Term], operands: Mapping[Address, Tensor]) -> list[Term]:
    return [
        term._replace(operands={name: operands.get((index, name), x) for name, x in term.operands.items()})
        for index, term in enumerate(terms)
    ]


def _laid_out(role: Role, tensor: Tensor) -> Tensor:
    """So that `Tiles.take` copies only what it takes."""
    return tensor.detach().contiguous() if role.per in ("query", "key") else tensor.detach()


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def _zeros(role: Role, like: Tensor) -> Tensor:
    """Every group adds to all of a table's entries, which float32 is too short for."""
    return like.new_zeros(like.shape, dtype=torch.float64 if role.per in ("head", "whole") else torch.float32)
