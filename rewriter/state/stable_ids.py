"""Checkpoints refer to our own functions and classes by a stable id, so that the code is free to move.

`TABLE` has a row for each: its id, where it is now, and the name under which releases without ids stored it, if they
did. To move or rename one, change the second column only. For a new recipe, add a row of two columns. Never change an
id or drop a row: a stored checkpoint may hold it.

Whatever has no row is pickled by its module's path, as a plug-in's recipes are, so a forgotten row never costs a
checkpoint. The tests search what they save for our paths, and fail on one.
"""

from __future__ import annotations

import io
import pickle
import pkgutil
import sys
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

from rewriter import debug

TABLE = """
PIL.opened                  adapters.PIL:opened                           adapters.PIL:opened

jax.blank_array             adapters.jax.arrays:blank_array
jax.deleted_array           adapters.jax.arrays:deleted_array
jax.typed_key               adapters.jax.arrays:typed_key
jax.jitted                  adapters.jax.functions:jitted
jax.loads                   adapters.jax.placement:loads
jax.structure               adapters.jax.trees:structure
jax.present_trace           adapters.jax.tracing:present_trace

matplotlib.canvas_of        adapters.matplotlib:canvas_of                 adapters.matplotlib:canvas_of
matplotlib.copy             adapters.matplotlib:copy                      adapters.matplotlib:copy
matplotlib.outside          adapters.matplotlib:outside                   adapters.matplotlib:outside
matplotlib.pyplot           adapters.matplotlib:pyplot                    adapters.matplotlib:pyplot
matplotlib.reader           adapters.matplotlib:reader                    adapters.matplotlib:reader
matplotlib.with_canvas      adapters.matplotlib:with_canvas               adapters.matplotlib:with_canvas

multiprocessing.block       adapters.multiprocessing:block                adapters.multiprocessing:block
multiprocessing.new_event   adapters.multiprocessing:new_event            adapters.multiprocessing:new_event
multiprocessing.new_lock    adapters.multiprocessing:new_lock             adapters.multiprocessing:new_lock
multiprocessing.new_manager adapters.multiprocessing:new_manager          adapters.multiprocessing:new_manager
multiprocessing.new_proxy   adapters.multiprocessing:new_proxy            adapters.multiprocessing:new_proxy

numpy.owner                 adapters.numpy.arrays:owner                   adapters.numpy.arrays:owner
numpy.view                  adapters.numpy.arrays:view                    adapters.numpy.arrays:view

pygame.window               adapters.pygame:window                        adapters.pygame:window

tensorflow.blank_dataset    adapters.tensorflow.datasets:blank_dataset    adapters.tensorflow.datasets:blank_dataset
tensorflow.blank_iterator   adapters.tensorflow.datasets:blank_iterator   adapters.tensorflow.datasets:blank_iterator
tensorflow.Operators        adapters.tensorflow.graphs:Operators          adapters.tensorflow.graphs:Operators
tensorflow.Traced           adapters.tensorflow.graphs:Traced             adapters.tensorflow.graphs:Traced
tensorflow.operators        adapters.tensorflow.graphs:operators          adapters.tensorflow.graphs:operators
tensorflow.unpack           adapters.tensorflow.graphs:unpack             adapters.tensorflow.graphs:unpack
tensorflow.blank_function   adapters.tensorflow.objects:blank_function    adapters.tensorflow.objects:blank_function
tensorflow.default_strategy adapters.tensorflow.objects:default_strategy  adapters.tensorflow.objects:default_strategy
tensorflow.mirrored_strategy adapters.tensorflow.objects:mirrored_strategy adapters.tensorflow.objects:mirrored_strategy
tensorflow.mutable_table    adapters.tensorflow.objects:mutable_table     adapters.tensorflow.objects:mutable_table
tensorflow.static_table     adapters.tensorflow.objects:static_table      adapters.tensorflow.objects:static_table
tensorflow.Placeholder      adapters.tensorflow.stages:Placeholder        adapters.tensorflow.stages:Placeholder
tensorflow.Private          adapters.tensorflow.stages:Private            adapters.tensorflow.stages:Private
tensorflow.Stage            adapters.tensorflow.stages:Stage              adapters.tensorflow.stages:Stage
tensorflow.Trait            adapters.tensorflow.stages:Trait              adapters.tensorflow.stages:Trait
tensorflow.blank_tensor     adapters.tensorflow.tensors:blank_tensor      adapters.tensorflow.tensors:blank_tensor
tensorflow.blank_variable   adapters.tensorflow.tensors:blank_variable    adapters.tensorflow.tensors:blank_variable
tensorflow.constant         adapters.tensorflow.tensors:constant          adapters.tensorflow.tensors:constant

torch.new_stream            adapters.torch.device_memory:new_stream       adapters.torch.device_memory:new_stream
torch.recorded_event        adapters.torch.device_memory:recorded_event   adapters.torch.device_memory:recorded_event
torch.whole_world           adapters.torch.distributed_ddp:whole_world    adapters.torch.distributed_ddp:whole_world
torch.idle                  adapters.torch.loaders:idle                   adapters.torch.loaders:idle
torch.traffic               adapters.torch.loaders:traffic                adapters.torch.loaders:traffic
torch.generator             adapters.torch.seeding:generator              adapters.torch.seeding:generator
torch.storage               adapters.torch.tensors:storage                adapters.torch.tensors:storage
torch.tensor                adapters.torch.tensors:tensor                 adapters.torch.tensors:tensor
torch.wrapped               adapters.torch.tensors:wrapped                adapters.torch.tensors:wrapped
torch.Globals               engine.workers:_Globals                       adapters.torch.workers:_Globals

tensorboardX.new_writer     adapters.tensorboardX:new_writer

tqdm.bar                    adapters.tqdm:bar                             adapters.tqdm:bar

pools.Ready                 determinism.pools.objects:Ready               runtime.pools.objects:Ready
pools.done_future           determinism.pools.objects:done_future         runtime.pools.objects:done_future
pools.gathered              determinism.pools.objects:gathered            runtime.pools.objects:gathered
pools.new_pool              determinism.pools.objects:new_pool            runtime.pools.objects:new_pool
pools.by_name               determinism.pools.routing:by_name             runtime.pools.routing:by_name
pools.Results               determinism.pools.waiting:Results             runtime.pools.waiting:Results

threads.Member              determinism.threads.crew:Member
threads.the_crew            determinism.threads.saving:the_crew
threads.unstarted           determinism.threads.saving:unstarted

outputs.by_name             outputs.calls:by_name                         runtime.outputs.calls:by_name
outputs.reopen              outputs.objects:reopen                        runtime.outputs.objects:reopen
outputs.table               outputs.objects:table                         runtime.outputs.objects:table
outputs.unpack              outputs.objects:unpack                        runtime.outputs.objects:unpack

record.Board                record.board:Board                            runtime.record.board:Board
record.tensorboard_writer   record:tensorboard_writer                     runtime.record:tensorboard_writer

python.Running              state.builtin.code:LiveFrame                  runtime.state.code:Running
python.empty_cell           state.builtin.code:empty_cell                 runtime.state.code:empty_cell
python.function             state.builtin.code:function                   runtime.state.code:function
python.imported             state.builtin.code:imported                   runtime.state.code:imported
python.method               state.builtin.code:method                     runtime.state.code:method
python.named_tuple          state.builtin.code:named_tuple                runtime.state.code:named_tuple
python.new_class            state.builtin.code:new_class                  runtime.state.code:new_class
python.project_module       state.builtin.code:project_module             runtime.state.code:project_module
python.read_only            state.builtin.stdlib:read_only                runtime.state.constants:read_only
python.blank_deque          state.builtin.containers:blank_deque          runtime.state.containers:blank_deque
python.filled               state.builtin.containers:filled               runtime.state.containers:filled
python.finished_thread      state.builtin.external:finished_thread        runtime.state.handles:finished_thread
python.log_file             state.builtin.external:log_file               runtime.state.handles:log_file
python.blank                state.builtin.instances:blank                 runtime.state.instances:blank
python.finished             state.builtin.iterators:finished              runtime.state.iterators:finished
python.tee_buffer           state.builtin.iterators:tee_buffer            runtime.state.iterators:tee_buffer
python.unstarted            state.builtin.iterators:unstarted             runtime.state.iterators:unstarted
python.new_event            state.builtin.external:new_event              runtime.state.opaque:new_event
python.new_lock             state.builtin.external:new_lock               runtime.state.opaque:new_lock
python.new_memo             state.builtin.external:new_memo               runtime.state.opaque:new_memo
python.new_queue            state.builtin.stdlib:new_queue                runtime.state.opaque:new_queue
python.locked               state.builtin.buffers:locked                  runtime.state.shared:locked
python.numbers              state.builtin.buffers:numbers                 runtime.state.shared:numbers
python.zeros                state.builtin.buffers:zeros                   runtime.state.shared:zeros
"""

_PACKAGE = "rewriter."
_ROWS = [line.split() for line in TABLE.splitlines() if line]
PLACES = {row[0]: _PACKAGE + row[1] for row in _ROWS}
"""Where the code of each id is now, as `module:name`."""
FORMER_NAMES = {_PACKAGE + former: row[0] for row in _ROWS for former in row[2:]}
"""The id of each `module:name` that states 1 and 2 stored."""
_IDS = {place: id_ for id_, place in PLACES.items()}
_FORMER_CLASS_NAMES = {PLACES[id_]: former.partition(":")[2] for former, id_ in FORMER_NAMES.items()}
_FORMER_PACKAGES = {
    "rewriter.runtime.outputs": "rewriter.outputs",
    "rewriter.runtime.pools": "rewriter.determinism.pools",
    "rewriter.runtime.record": "rewriter.record",
}
FIRST_VERSION = 3
"""The first version of the state that holds ids."""
OUR_CLASS = "object"


class UnknownId(LookupError):
    """A later release wrote the checkpoint."""


def find(id_: str) -> Any:
    """Return the function or class that an id stands for."""
    if id_ not in PLACES:
        raise UnknownId(id_)
    return pkgutil.resolve_name(PLACES[id_])


# A pickle can only name a function by its module. This one exists in memory alone, so it never has to move.
find.__module__ = "detrain_ids"
sys.modules[find.__module__] = ModuleType(find.__module__)
vars(sys.modules[find.__module__])["find"] = find


def is_ours(obj: Any) -> bool:
    """Tell whether a function or a class was defined in this package."""
    return str(obj.__module__).startswith(_PACKAGE)


def id_of(module: str, name: str) -> str | None:
    return _IDS.get(f"{module}:{name}")


def present_name(module: str, name: str = "") -> tuple[str, str]:
    """Return where the code is now that an earlier release stored by its path. Others' paths come back unchanged."""
    if module.startswith(_PACKAGE):
        if id_ := FORMER_NAMES.get(f"{module}:{name}"):
            module, _, name = PLACES[id_].partition(":")
            return module, name
        for old, new in _FORMER_PACKAGES.items():
            if f"{module}.".startswith(f"{old}."):
                return new + module.removeprefix(old), name
    return module, name


def class_name(cls: type, version: int = FIRST_VERSION) -> str:
    """Return the name by which a state of this version checks an object's class.

    All of our own classes go by one name, so that any of them can be renamed.
    """
    if not is_ours(cls):
        return cls.__name__
    if version >= FIRST_VERSION:
        return OUR_CLASS
    return _FORMER_CLASS_NAMES.get(f"{cls.__module__}:{cls.__qualname__}", cls.__name__)


class Pickler(pickle.Pickler):
    """Writes our functions and classes by their ids. Python does not ask it about numbers, strings or containers."""

    def reducer_override(self, obj: Any) -> Any:
        if (type(obj) is FunctionType or issubclass(type(obj), type)) and is_ours(obj):
            if id_ := id_of(obj.__module__, obj.__qualname__):
                return find, (id_,)
            debug.log(f"{obj.__module__}:{obj.__qualname__} has no stable id, so it is stored by its path")
        return NotImplemented


class Unpickler(pickle.Unpickler):
    """Also reads the paths that releases without ids wrote."""

    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(*present_name(module, name))


def dumps(obj: Any, buffer_callback: Callable[[pickle.PickleBuffer], None] | None = None) -> bytes:
    """`pickle.dumps` for anything that goes into a checkpoint and may hold code of ours."""
    file = io.BytesIO()
    Pickler(file, 5, buffer_callback=buffer_callback).dump(obj)
    return file.getvalue()


def loads(data: bytes) -> Any:
    return Unpickler(io.BytesIO(data)).load()
