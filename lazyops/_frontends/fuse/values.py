"""The values of one call of a fused function: their formulas, and their memory once something needs it."""

from __future__ import annotations

import math
import warnings
import weakref
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from lazyops._codegen.runtime import readable_bytes
from lazyops._codegen.vocabulary import dense_strides
from lazyops._compat import torch_internals
from lazyops._errors import LargeResultWarning, unsupported, users_stack_level
from lazyops._evaluation.evaluate import listeners
from lazyops._frontends.fuse import deferred, layers, memory, pairs, scalings, stages, stencils
from lazyops._frontends.fuse.deferred import Deferred, Handler, root_of, tensors_in, viewed, views_above
from lazyops._frontends.fuse.inputs import Inputs, Leaf
from lazyops._frontends.fuse.tape import Twin, twin_of
from lazyops._graph import Node, device_of, walk
from lazyops._graph.elementwise import detached, is_inexact
from lazyops._selections import selecting

# A value is of the order of the inputs up to this many times the largest, and always up to the floor.
# A larger one is pairwise: it stays a formula if it can, and is otherwise stored only within the workspace.
SIZE_RATIO = 16
SIZE_FLOOR = 2**14
# Beyond this size, an input counts only for the values that are made from it, unless it is given as
# data. Or else a model's largest weight or activation would make its attention's scores seem small.
SHARED_MEASURE = 2**14
# Between stages, values are stored up to this many times the largest input.
STAGE_RATIO = 4
# A value up to this size may be stored on the way to another, in case its gradient is asked for.
MAX_WATCHED_ELEMENTS = 2**22
# Fewer operations than the first are always one program. Under the second, one may be twice as deep.
STAGED_FROM, FEW_OPERATIONS = 10, 40
# A loop is evaluated as it goes, so that it does not hold on to the tensors of every iteration.
CUT_EVERY = 1024

_AS_IT_IS = nullcontext()
_WAYS_OUT = (
    "Reduce it first, or apply the operation to a few rows at a time. To store it after all, return it from "
    "the fused function and apply the operation outside"
)


class Values:
    # Whether halves are rounded between operations, as torch's are.
    rounds_halves = True
    # Whether pairs that fit the workspace may be stored for torch.
    stores_pairs = True

    def __init__(self, handler: Handler, is_pure: bool) -> None:
        self._handler = weakref.ref(handler)
        self.inputs, self.is_pure = Inputs(is_pure), is_pure
        # None once the function has returned.
        self.arguments: Any = None
        self._largest_argument = 0
        self._formulas: list[weakref.ref[Deferred]] = []
        self._operations = 0
        self._next_cut = CUT_EVERY
        self.records = False
        # The node and the result of a `nonzero`, for as long as it is the function's last use of torch.
        self.last_listing: tuple[Node, Any] | None = None
        # The operations that were programs of their own.
        self.ran_apart: dict[str, None] = {}
        self.checkpoint = torch_internals.checkpoint_hooks()
        # The outputs of the largest layer that torch could compute, and of the largest narrow one.
        self.largest_layer = self.features = 0
        self._largest_declared = 0
        # Whether the operator at hand comes from `torch.vmap`, whose next may make pairs of a small result.
        self.is_below_vmap = False
        # Whether a `topk` or a sort has been made.
        self.has_searched = False
        # Whether a long loop has kept many values. Its last few steps are then cut like the others.
        self._collects = False
        self._folded: dict[Node, scalings.Folded] = {}

    def begin(self, arguments: Any) -> None:
        self.arguments = arguments
        with torch_internals.without_torch_functions():
            given = tensors_in(arguments)
            self._measure(each for each in given if not isinstance(each, torch.nn.Parameter))
            self._largest_argument = self.inputs.largest
            self._measure(given)

    def new(self, node: Node, needs_gradient: bool, twin: Twin | None = None) -> Deferred:
        """Without a twin it is contiguous."""
        strides = twin.strides if twin else dense_strides(node.shape)
        make = torch_internals.tensor_without_memory
        value: Deferred = make(Deferred, node.shape, strides, dtype=node.dtype, device=device_of(node))
        handler = self._handler()
        assert handler is not None
        value.handler = handler
        self.assign(value, node, needs_gradient, twin)
        self._formulas.append(weakref.ref(value))
        return value

    def assign(self, value: Deferred, node: Node, needs_gradient: bool, twin: Twin | None) -> None:
        records = torch.is_grad_enabled()
        value.node, value.records, node.twin = node, records, twin
        value.needs_gradient = needs_gradient and records and is_inexact(node.dtype)
        self._operations += 1
        self.records |= records

    def alive(self) -> list[Deferred]:
        """Those that are in use and have no memory."""
        values = [value for made in self._formulas if isinstance(value := made(), Deferred)]
        if len(values) < len(self._formulas):
            self._formulas = list(map(weakref.ref, values))
        return values

    def node_of(self, tensor: torch.Tensor, records: bool = True) -> Node:
        """Its contents now. `records` says whether their user takes part in gradients."""
        if not isinstance(tensor, Deferred):
            return self.inputs.leaf(tensor)
        if tensor.view_of is not None:
            self._follow_base(tensor)
        return tensor.node if tensor.records else _as_seen(tensor, records)

    def _follow_base(self, value: Deferred) -> None:
        for view in views_above(value):
            assert view.view_of is not None
            base = view.view_of.base
            if (current := self.contents(base)) is not view.base_node:
                seen = _as_seen(base, view.records) if isinstance(base, Deferred) else current
                view.node, view.base_node = view.view_of.of_node(seen), current
                operands = [twin_of(current)] * view.view_of.passes_gradient
                view.node.twin = Twin(view.node.shape, view.stride(), operands)
                view.needs_gradient = deferred.needs_gradient(view)

    def contents(self, tensor: torch.Tensor) -> Node:
        """What changes exactly when the tensor is written to."""
        return tensor.node if isinstance(tensor, Deferred) else self.inputs.leaf(tensor)

    def is_small(self, node: Node) -> bool:
        """Whether it is of the order of the inputs, whichever of the arguments have been used so far."""
        return node.numel <= SIZE_FLOOR or not self._exceeds(node, SIZE_RATIO)

    def is_features(self, value: torch.Tensor) -> bool:
        """Whether it has memory, or takes so little that a stage could store it."""
        return not isinstance(value, Deferred) or not self._exceeds(value.node, STAGE_RATIO)

    def _exceeds(self, node: Node, ratio: int) -> bool:
        elements = node.numel
        if elements > ratio * self.largest_input():
            return True
        may_be_pairs = len(node.shape) > 1 and sorted(node.shape)[-2] > pairs.MAX_FEATURES
        return may_be_pairs and elements > ratio * self._largest_for([node], -(-elements // ratio))

    def _largest_for(self, roots: Iterable[Node], enough: float = math.inf) -> int:
        """The elements of the largest input that counts for them, or of any that has `enough`."""
        enough, largest = min(enough, self.largest_input()), max(SHARED_MEASURE, self._largest_argument)
        pending = list(roots)
        seen = set(pending)
        while pending and largest < enough:
            node = pending.pop()
            if node.kind == "input" and node.numel > largest:
                largest = node.numel
            for operand in node.operands:
                # A stored mask says nothing of the scores that it hides.
                if operand not in seen and (operand.dtype is not torch.bool or node.dtype is torch.bool):
                    seen.add(operand)
                    pending.append(operand)
        return min(largest, self.inputs.largest)

    def is_large_formula(self, value: torch.Tensor) -> bool:
        """As a mask is, which may be stored if it holds no data, and is better not."""
        return isinstance(value, Deferred) and value.numel() > SIZE_FLOOR and self._exceeds(value.node, 1)

    def declare(self, elements: int) -> None:
        """Of a formula that torch could have made instead. One as large may be stored, with a warning."""
        self._largest_declared = max(self._largest_declared, elements)

    def is_within_room(self, elements: int, dtype: torch.dtype, device: torch.device) -> bool:
        """Whether torch may make a value of this size, and keep it for its gradient."""
        is_of_own_order = elements <= max(layers.OWN_ORDER * self.largest_input(), self.features)
        return is_of_own_order or (
            self.stores_pairs and elements * dtype.itemsize <= memory.spare_bytes(device)
        )

    def largest_input(self) -> int:
        return self.inputs.largest

    def is_bulky(self, value: torch.Tensor) -> bool:
        """Whether it is better not stored, even if it could be."""
        is_large = value.numel() > self.inputs.largest and value.nbytes > memory.spare_bytes(value.device)
        return is_large and isinstance(value, Deferred)

    def has_pairs(self, arguments: Any, beside: int = 0) -> bool:
        """`beside` is the size of a value that counts as an input."""
        with torch_internals.without_torch_functions():
            tensors = tensors_in(arguments)
            self._measure(tensors)
            for x in tensors:  # noqa: SIM110 (it is asked at most operations)
                if isinstance(x, Deferred) and self._is_pairwise(x, beside):
                    return True
            return False

    def _measure(self, tensors: Iterable[torch.Tensor]) -> None:
        self.inputs.measure([tensor for tensor in tensors if not isinstance(tensor, Deferred)])

    def read(self, value: torch.Tensor, name: str, reason: str) -> torch.Tensor:
        """For a value whose data decides what is built. Even with memory, it counts as an evaluation."""
        for listener in listeners.get():
            listener()
        return self.store([value], name, reason, ()).get(id(value), value)

    @contextmanager
    def reading(self, node: Node) -> Iterator[None]:
        """To evaluate something without a gradient from a node, which itself stays a formula."""
        for leaf in walk([node]):
            if isinstance(leaf, Leaf):
                leaf.require_unchanged()
        with torch.no_grad():
            yield

    def is_one_program(self, nodes: Sequence[Node]) -> bool:
        if self._operations < STAGED_FROM:
            return True
        limit = self._stage_elements(nodes)
        if not self._folded and stages.is_simple(nodes, limit):
            return True
        if stages.is_long(nodes, limit, stages.MAX_DEPTH * (1 + (self._operations < FEW_OPERATIONS))):
            return False
        return not scalings.chains(nodes, limit, (), self._folded) and not stencils.has_many_routes(
            nodes, limit
        )

    def _in_stages(
        self,
        roots: Sequence[Node],
        limit: int | None,
        used_later: Sequence[Node] | None,
        watched: Collection[Node],
    ) -> stages.Tensors:
        """Without a limit, the roots' inputs set it."""
        own = self._stage_elements(roots)
        if not self._folded and not self._collects and stages.is_simple(roots, own, limit or own):
            return stages.in_simple_stages(roots, limit or own, used_later, watched)
        cuts = self._cuts(roots, roots)  # which may change the graph
        return stages.in_stages(roots, limit or self._stage_elements(roots), used_later, watched, cuts)

    def _cuts(self, roots: Sequence[Node], kept: Collection[Node]) -> set[Node]:
        """Fold the chains of scalings under the roots, and give the values at which stages must end."""
        limit = self._stage_elements(roots)
        chains = scalings.chains(roots, limit, kept, self._folded)
        cuts = {cut for chain in chains for cut in scalings.fold(chain, self._folded)}
        return cuts | stages.shared_by(set(roots), walk(roots), limit) if self._collects else cuts

    def _stage_elements(self, roots: Iterable[Node]) -> int:
        return STAGE_RATIO * max(self._largest_for(roots), 1)

    def data_shapes(self) -> list[Sequence[int]]:
        given = (x for x in tensors_in(self.arguments) if not isinstance(x, Deferred) and not x.is_nested)
        return [x.shape for x in (*given, *self.inputs.leaves())]

    def _is_pairwise(self, value: Deferred, beside: int = 0) -> bool:
        node = value.node
        # To use a value after the call is to ask for it as a result.
        if self.arguments is None or self.is_small(node) or node.numel <= SIZE_RATIO * beside:
            return False
        root = root_of(value)
        if root is not value and not (isinstance(root, Deferred) and self._is_pairwise(root)):
            return not self._fits(value) and pairs.has_two_sides(node.shape, self.data_shapes())
        if _is_spelled_out(value):
            is_bulky = value.nbytes > memory.spare_bytes(value.device)
            return is_bulky and any(pairs.has_two_sides(x.shape, self.data_shapes()) for x in (value, root))
        return not (self.has_searched and pairs.is_of_neighbours(node, self.is_small, self.data_shapes()))

    def _fits(self, value: torch.Tensor) -> bool:
        return self.stores_pairs and value.nbytes <= memory.workspace_bytes(value.device)

    def _owner(self, value: Deferred, name: str, reason: str, is_written: bool) -> torch.Tensor:
        """What must have memory for torch to use the value."""
        root = root_of(value)
        # A slice of a pairwise value can be computed to be read, but a write to it would be lost.
        is_slice = isinstance(root, Deferred) and not is_written and self._is_pairwise(root)
        owner = value if is_slice and (value.numel() < root.numel() or not self._fits(root)) else root
        beside = max(self.features, self.inputs.largest)
        if not isinstance(owner, Deferred) or not self._is_pairwise(owner, beside):
            return owner
        # It must not raise the measure by which later values are small.
        self.inputs.intermediate_sizes.add(owner.numel())
        if self._fits(owner) or selecting.warns_of_storing(owner.node):
            return owner
        cause = f"{name} cannot be fused, as {reason}"
        size = f"a pairwise value of shape {owner.node.shape}, {readable_bytes(owner.nbytes)}"
        if not _is_spelled_out(owner) and owner.numel() > self._largest_declared:
            raise unsupported(
                f"{cause}. To run it in torch would store {size}, which is beyond the workspace of "
                f"{readable_bytes(memory.workspace_bytes(owner.device))}. {_WAYS_OUT}"
            )
        warnings.warn(f"{cause}, and so stores {size}", LargeResultWarning, stacklevel=users_stack_level())
        return owner

    def store(
        self, operands: Sequence[torch.Tensor], name: str, reason: str, written: Sequence[torch.Tensor]
    ) -> dict[int, torch.Tensor]:
        """Make real tensors of the operands of an operation that runs in torch.

        A slice of a pairwise value stays a formula that follows it. Its copy is returned, by its `id`.
        """
        self._measure(operands)
        targets = set(map(id, written))
        formulas = tensors_in(operands, Deferred)
        owners = [self._owner(value, name, reason, id(value) in targets) for value in formulas]
        return self.store_by(owners, formulas)

    def store_by(
        self, owners: Sequence[torch.Tensor], formulas: Sequence[Deferred]
    ) -> dict[int, torch.Tensor]:
        """Each of the owners is a formula's root, or else the formula itself."""
        self.run_layers(owners)
        copies = self._store_early(
            [x for x in tensors_in(owners, Deferred) if isinstance(root_of(x), Deferred)]
        )
        for value in formulas:
            if id(value) not in copies and (base := self.take_view(value)) is not value:
                copies[id(value)] = base
        return copies

    def run_layers(self, wanted: Iterable[torch.Tensor]) -> None:
        """Have torch compute those under the wanted values that are not worth keeping as formulas."""
        if not self.largest_layer or (handler := self._handler()) is None:
            return
        roots = [self.node_of(value, records=False) for value in wanted if isinstance(value, Deferred)]
        for node, layer in layers.for_torch(roots, SIZE_RATIO).items():
            with self.reading(node), torch_internals.recording_gradients(layer.records):
                # Autocast was applied when the formula was made.
                with torch_internals.without_autocast():
                    operands = [leaf.data.to(node.dtype) for leaf in layer.leaves]
                    tensor = handler.in_torch("nn.linear", torch.nn.functional.linear, operands, {})
                for value in [x for x in self.alive() if x.node is node]:
                    self._give_memories([(value, tensor)])
                    tensor = value
                self.inputs.leaf(tensor).stand_for(node)

    def take_view(self, value: torch.Tensor) -> torch.Tensor:
        """Have torch take it, and those that lead to it, from a base that has memory."""
        self.node_of(value)
        return self._take(value)

    def _take(self, value: torch.Tensor) -> torch.Tensor:
        tensor = root_of(value)
        for view in views_above(value):
            assert view.view_of is not None
            taken, node = viewed(tensor, [(view.view_of.of_tensor, view.records)]), view.node
            if taken is tensor:
                continue
            is_watched = view.needs_gradient and self.is_small(node)
            if view.needs_gradient and not is_watched and node in self._in_use():
                deferred.bypass([view])
            view.become(taken)
            if is_watched:  # so the gradients of the formulas that use it pass through the tensor
                self.inputs.leaf(view).stand_for(node)
            tensor = view
        return tensor

    def _in_use(self) -> set[Node]:
        return stages.operands_of(walk(value.node for value in self.alive()))

    def take_views(self) -> None:
        for value in self.alive():
            if not isinstance(root_of(value), Deferred):
                self.take_view(value)

    def _give_memories(self, tensors: Iterable[tuple[Deferred, torch.Tensor]]) -> None:
        """Their views with gradients follow at once, while it is known which contents those show."""
        views = [x for x in self.alive() if x.view_of and x.needs_gradient and self.is_small(x.node)]
        for view in views:
            self.node_of(view)
        for value, tensor in tensors:
            value.become(tensor)
        for view in views:
            if not isinstance(root_of(view), Deferred):
                self._take(view)

    def _on_the_way(self, roots: Collection[Node], limit: int = 0) -> tuple[list[Deferred], list[Deferred]]:
        """The values under the roots whose gradient may yet be asked for: those to store, and the larger."""
        nodes = walk(roots)
        for leaf in nodes:
            if isinstance(leaf, Leaf):
                leaf.require_unchanged()
        used = stages.operands_of(nodes)
        if not (passed := [x for x in self.alive() if x.needs_gradient and x.node in used]):
            return [], []
        if not limit:
            largest = self._largest_for(roots)
            limit = max(STAGE_RATIO * largest, min(SIZE_RATIO * largest, MAX_WATCHED_ELEMENTS), SIZE_FLOOR)
        small, large = list[Deferred](), list[Deferred]()
        for value in passed:
            root = root_of(value)
            is_large = isinstance(root, Deferred) and not self._is_storable(root.node, limit)
            (large if is_large else small).append(value)
        if views := [value for value in small if value.view_of]:
            self._store_early([root for root in map(root_of, views) if isinstance(root, Deferred)])
            for view in views:
                self.take_view(view)
        return [x for x in small if isinstance(x, Deferred) and x.view_of is None], large

    def _is_storable(self, node: Node, limit: int) -> bool:
        return node.numel <= limit and self.is_small(node)

    def watch(self, value: Deferred) -> None:
        """Have the gradient of what is made of it pass through the tensors of the values on the way."""
        passed, large = self._on_the_way([detached(self.node_of(value))])
        deferred.bypass(large)
        self._store_early(passed)

    def _store_early(self, values: list[Deferred]) -> dict[int, torch.Tensor]:
        if not values:
            return {}
        given = [self.node_of(value, records=False) for value in values]
        limit = self._stage_elements(given)
        if found := [x for x in self.alive() if x.view_of is None and stages.is_extreme(x.node)]:
            searches = stages.searches_in(given)
            found = [x for x in found if stages.is_found_by(searches, x.node, limit)]
        roots = {self.node_of(value, records=False) for value in (*values, *found)}
        passed, large = self._on_the_way(roots)
        deferred.bypass(x for x in large if isinstance(x, Deferred) and x.node not in roots)
        every = {id(x): x for x in (*values, *found, *passed) if isinstance(x, Deferred)}
        if not every:
            return {}
        watched = {x.node for x in every.values() if x.needs_gradient and not x.view_of}
        used_later = [value.node for value in self.alive()]
        with self._evaluating():
            nodes = [x.node for x in every.values()]
            computed = self._in_stages(nodes, limit, used_later, watched)
        tensors = {key: self.as_made(computed[value.node], value.records) for key, value in every.items()}
        self._give_memories([(x, tensors.pop(key)) for key, x in every.items() if x.view_of is None])
        return tensors

    def keep_graph_short(self) -> None:
        if self._operations < self._next_cut:
            return
        self._next_cut = self._operations + CUT_EVERY
        limit = self._stage_elements(value.node for value in self.alive())
        deferred.bypass(self._on_the_way([value.node for value in self.alive()], limit)[1])
        alive = self.alive()
        self._collects |= len(alive) > 2 * stages.MAX_WIDTH
        watched = [
            x for x in alive if x.needs_gradient and not x.view_of and self._is_storable(x.node, limit)
        ]
        with self._evaluating():
            roots = [value.node for value in alive]
            cuts = self._cuts(roots, ())
            computed = stages.run_early_stages(roots, limit, {x.node for x in watched}, cuts)
        self._give_memories([(value, computed[value.node]) for value in watched if value.node in computed])

    def evaluate(self, nodes: Sequence[Node], watched: Collection[Node]) -> stages.Tensors:
        """For the results of the call."""
        for leaf in self.inputs.leaves():
            leaf.require_unchanged()
        with torch.set_grad_enabled(self.records):
            if nodes and (watched or not self.is_one_program(nodes)):
                return self._in_stages(nodes, None, None, watched)
            return stages.on_their_devices(nodes)

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        """The formulas were not made in the modes that the function is in now."""
        with torch_internals.recording_gradients(self.records), self.outside_checkpoints():
            yield

    def outside_checkpoints(self) -> AbstractContextManager[None]:
        """Suspend those that began during the call. Mostly there are none."""
        if torch_internals.checkpoint_hooks() is None:
            return _AS_IT_IS
        return torch_internals.outside_checkpoints(self.checkpoint)

    def as_made(self, tensor: torch.Tensor, records: bool) -> torch.Tensor:
        return tensor if records or not self.records else tensor.detach()


def _is_spelled_out(value: Deferred) -> bool:
    """What holds no data, as `torch.zeros(n, d)`, has a size that the code asks for in so many words."""
    return value.is_declared or all(x.kind != "input" for x in walk([value.node]))


def _as_seen(value: Deferred, records: bool) -> Node:
    hidden = records and not value.records and is_inexact(value.node.dtype)
    return detached(value.node) if hidden else value.node
