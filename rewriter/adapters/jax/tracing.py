"""While JAX traces a function, its loops build a graph and train nothing. What tracing leaves behind is no state."""

from __future__ import annotations

from typing import Any

import jax
from jax._src import core  # Only here can one ask whether any trace is open.

from rewriter.plugin import External, Host, Parts, Recipe, TypeHandler, attributes, require


def install(host: Host) -> None:
    require(core, "trace_state_clean", "OpaqueTraceState", "get_opaque_trace_state")
    host.pass_through_when(lambda: not core.trace_state_clean())
    host.register(core.OpaqueTraceState, TraceState())
    stages = (jax.stages.Compiled, jax.stages.Lowered, jax.stages.Traced)
    for cls in (core.Tracer, core.Trace, core.Jaxpr, core.ClosedJaxpr, core.Primitive, *stages):
        host.register(cls, External())


class TraceState(TypeHandler):
    """Flax notes in each variable the trace that may change it. Between two steps that is the outermost."""

    def write(self, obj: Any, parts: Parts) -> None:
        """Earlier releases stored it as a blank with attributes."""
        attributes(obj).update(attributes(present_trace()))

    def recipe(self, obj: Any) -> Recipe:
        return present_trace, ()


def present_trace() -> Any:
    return core.get_opaque_trace_state()
