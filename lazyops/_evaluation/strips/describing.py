"""What the steps of a flat graph with opaque nodes would run, for `explain` and `source`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from lazyops._codegen.vocabulary import dense_strides, stored_elements
from lazyops._evaluation.strips.planning import Call, Launch, program_for
from lazyops._expansion import Layout
from lazyops._graph import FlatGraph
from lazyops._graph.derived import Derived, Graph


def outline(
    flat: FlatGraph, layouts: Sequence[Layout], workspace: int, is_repeated: bool = False
) -> Iterator[str | tuple[FlatGraph, Sequence[Layout]]]:
    """Lines of text, and the compiler's programs. A loop shows its first strip."""
    if not flat.has_opaque:
        yield flat, layouts
        return
    given = zip(Graph.of(flat).inputs, layouts, strict=True)
    data = sum(stored_elements(x.shape, strides) * x.dtype.itemsize for x, (strides, _) in given)
    known = dict(enumerate(layouts))

    def of(derived: Derived) -> list[Layout]:
        inputs = zip(derived.tensors, Graph.of(derived.flat).inputs, strict=True)
        return [known.get(slot, (dense_strides(x.shape), True)) for slot, x in inputs]

    for step, _ in program_for(flat, data, workspace, is_repeated).steps:
        if isinstance(step, Launch):
            yield step.derived.flat, of(step.derived)
        elif isinstance(step, Call):
            yield f"in torch, on stored operands: {step.operation.name}"
        else:
            first = step.bodies[0]
            for slot, part in first.slices.items():
                known |= {slot: known[part.source]} if part.source in known else {}
            yield f"for each of {sum(x.strips for x in step.bodies)} strips of {first.span.length} rows:"
            yield from outline(first.derived.flat, of(first.derived), workspace, is_repeated or step.repeats)
            yield "end of the strip"
