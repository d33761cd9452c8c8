"""Running the parts of a loop on threads, from inside a kernel.

numba's own ``parallel=True`` changes torch's thread count, kills forked DataLoader workers and
aborts when two threads call it. A second pool would also share its cores with torch's OpenMP
threads, which spin for milliseconds after each operation. So kernels run on those very threads,
or where that is not possible on new ones.
"""

import ctypes
import os
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils

from som_torch.kernels.cpu.launch import intrinsic, piece

Team = tuple[int, int]
"""The address of OpenMP's entry point or 0, and the number of threads."""

# About 10 microseconds of multiply-adds: less is not worth handing over.
MIN_WORK = 500_000
# Several parts a thread, so that one which starts late or shares its core holds nobody up.
PARTS_PER_THREAD = 4

_FIRST_PROCESS = os.getpid()
_OPENMP: Any = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
_OPENMP_ADDRESS = ctypes.cast(_OPENMP, ctypes.c_void_p).value or 0

# What the threads of one loop share: three counters, then the loop and its arguments.
_NEXT, _RUNNING, _FAILED, _COUNT, _STEP, _ARGUMENTS = range(6)
_WORD, _POINTER = cgutils.intp_t, cgutils.voidptr_t
_TASK = ir.FunctionType(ir.VoidType(), [_POINTER])


def current_team() -> Team:
    # OpenMP's threads do not survive a fork.
    return _OPENMP_ADDRESS if os.getpid() == _FIRST_PROCESS else 0, torch.get_num_threads()


@piece
def divide(team: Team, count: int, work: float, multiple: int) -> tuple[int, int, int, int]:
    """Parts of ``range(count)`` that start at a `multiple`; an item costs `work` multiply-adds."""
    openmp, threads = team
    least = MIN_WORK if openmp else 10 * MIN_WORK
    parts = min(threads * PARTS_PER_THREAD, int(count * work / least), -(-count // multiple))
    if threads == 1 or parts < 2:
        return openmp, 1, count, max(1, count)
    # OpenMP rebuilds its team whenever the size changes.
    step = -(-count // (parts * multiple)) * multiple
    return openmp, threads if openmp else min(threads, parts), count, step


@intrinsic
def run_parts(typing: Any, function: Any, parts: Any, arguments: Any) -> Any:
    """Call ``function(start, stop, *arguments)`` for all `parts`, which come from `divide`."""
    called = function.get_call_type(typing, (types.intp, types.intp, *arguments), {})

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        openmp, threads, count, step = cgutils.unpack_tuple(builder, values[1])
        fields = [_WORD(0), threads, _WORD(0), count, step, _borrow(builder, values[2], arguments)]
        shared = cgutils.alloca_once_value(builder, cgutils.make_anonymous_struct(builder, fields))
        compiled = function.dispatcher.overloads[called.args]
        context.add_linking_libs([compiled.library])
        task = _define_task(context, builder.module, compiled, shared.type)

        with builder.if_else(builder.icmp_signed(">", threads, _WORD(1))) as (several, alone):
            with several, builder.if_else(cgutils.is_null(builder, openmp)) as (new, torchs):
                with new:
                    _on_new_threads(builder, task, shared, threads)
                with torchs:
                    _on_openmp(builder, task, shared, threads, openmp)
            with alone:
                builder.call(task, [builder.bitcast(shared, _POINTER)])
        with cgutils.if_unlikely(builder, cgutils.is_true(builder, _add(builder, shared, _FAILED))):
            # Kernels check nothing, so only an allocation can fail.
            context.call_conv.return_user_exc(builder, MemoryError, ("a kernel ran out of memory",))
        return context.get_dummy_value()

    return types.none(function, parts, arguments), emit


def _borrow(builder: Any, value: Any, kind: Any) -> Any:
    """`value` with arrays that have no reference count, for which the threads would compete."""
    if isinstance(kind, types.Array):
        return builder.insert_value(value, value.type.elements[0](None), 0)
    for index, member in enumerate(getattr(kind, "types", ())):
        borrowed = _borrow(builder, builder.extract_value(value, index), member)
        value = builder.insert_value(value, borrowed, index)
    return value


def _add(builder: Any, shared: Any, counter: int, amount: Any = 0) -> Any:
    """Add to a counter atomically, and return what it was."""
    amount = _WORD(amount) if isinstance(amount, int) else amount
    address = cgutils.gep_inbounds(builder, shared, 0, counter)
    return builder.atomic_rmw("add", address, amount, "seq_cst")


def _define_task(context: Any, module: Any, compiled: Any, shared_type: Any) -> Any:
    """The C function that each thread runs: it takes parts until none is left."""
    task = ir.Function(module, _TASK, module.get_unique_name("task"))
    task.linkage = "internal"
    task.attributes.add("noinline")
    entry, take, work, done = (task.append_basic_block() for _ in range(4))
    builder = ir.IRBuilder(entry)
    shared = builder.bitcast(task.args[0], shared_type)
    count, step, arguments = (
        builder.load(cgutils.gep_inbounds(builder, shared, 0, field))
        for field in (_COUNT, _STEP, _ARGUMENTS)
    )
    builder.branch(take)

    builder.position_at_end(take)
    start = _add(builder, shared, _NEXT, step)
    builder.cbranch(builder.icmp_signed("<", start, count), work, done)

    builder.position_at_end(work)
    stop = builder.add(start, step)
    stop = builder.select(builder.icmp_signed("<", stop, count), stop, count)
    values = start, stop, *cgutils.unpack_tuple(builder, arguments, len(arguments.type))
    status, _ = context.call_internal_no_propagate(
        builder, compiled.fndesc, compiled.signature, values
    )
    _add(builder, shared, _FAILED, builder.zext(status.is_error, _WORD))
    builder.branch(take)

    builder.position_at_end(done)
    _add(builder, shared, _RUNNING, -1)
    builder.ret_void()
    return task


def _on_openmp(builder: Any, task: Any, shared: Any, threads: Any, address: Any) -> None:
    unsigned = cgutils.int32_t
    kind = ir.FunctionType(ir.VoidType(), [task.type, _POINTER, unsigned, unsigned])
    arguments = task, builder.bitcast(shared, _POINTER), builder.trunc(threads, unsigned)
    builder.call(builder.inttoptr(address, kind.as_pointer()), [*arguments, unsigned(0)])


def _on_new_threads(builder: Any, task: Any, shared: Any, threads: Any) -> None:
    """Python's portable way to start a thread, which needs no interpreter lock."""
    identity = ir.IntType(8 * ctypes.sizeof(ctypes.c_ulong))
    kind = ir.FunctionType(identity, [task.type, _POINTER])
    start = cgutils.get_or_insert_function(builder.module, kind, "PyThread_start_new_thread")
    data = builder.bitcast(shared, _POINTER)
    with cgutils.for_range(builder, builder.sub(threads, _WORD(1))):
        refused = builder.icmp_signed("==", builder.call(start, [task, data]), identity(-1))
        _add(builder, shared, _RUNNING, builder.sext(refused, _WORD))
    builder.call(task, [data])
    wait, done = builder.append_basic_block(), builder.append_basic_block()
    builder.branch(wait)
    builder.position_at_end(wait)
    builder.cbranch(cgutils.is_true(builder, _add(builder, shared, _RUNNING)), wait, done)
    builder.position_at_end(done)
