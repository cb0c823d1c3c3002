"""Which rounds can be lied to without any harm to the card.

A lie may spoil data. It must never lead to an illegal access, a hang or a double free. The rules
go by what a round calls and not by its name, and hold on the simulator too.
"""

from collections.abc import Iterable, Sequence

from stressd.gpu.backend import Kernel
from stressd.gpu.batch import Batch
from stressd.gpu.steps import Block, Call, Kind

DATA_ONLY = frozenset(
    {
        *("atomic_messages.converse", "atomic_updates.update_cells"),
        *("atomics.add_ten", "atomics.flood", "atomics.prepare"),
        *("blocks.audit", "blocks.stamp"),
        "capture_modes.square",
        "dataflow.mix",
        *("gemm_kernels.checksum", "gemm_kernels.compare", "gemm_kernels.fill"),
        *("gemm_kernels.match", "gemm_kernels.project", "gemm_kernels.weigh"),
        "held.digest",
        "sm_chains.chains",
        *("sm_storage.async_copy", "sm_storage.cluster", "sm_storage.l1_cache"),
        *("sm_storage.l2_cache", "sm_storage.make_table", "sm_storage.registers"),
        "sm_storage.shared_memory",
        "thread_ids.visit",
        *("transfers.check", "transfers.make"),
        *("vram_kernels.hammer", "vram_kernels.sweep"),
        *("vram_kernels.reread", "vram_kernels.scatter"),  # they use only sealed addresses
    }
)
"""Kernels, as file.name, that stay in bounds and end whatever the memory that they read holds.

A workload with any other kernel is never lied to.
"""

LEAVE_WORK_BEHIND = (
    *("ignored_wait", "early_event_query", "early_event_sync"),
    *("early_stream_query", "early_stream_sync"),
)
"""After these lies, a round can end with its work still queued."""

_FREES = ("cuMemFree", "cudaFree", "cuMemUnmap", "cuMemHostUnregister", "cuModuleUnload")
_POOLS = ("cuMemAllocAsync", "cuMemAllocFromPool", "cuMemPool", "cuGraphAddMemAllocNode")
_CAPTURES = ("cuStreamBeginCapture",)
_CONTEXTS = ("cuCtxCreate", "cuCtxDestroy", "cuCtxSetCurrent", "cuCtxPushCurrent")
# A stream that waits for a value would hang if the write of that value were lost or late.
_ALWAYS = (*_CONTEXTS, "cuStreamWaitValue", "cuStreamBatchMemOp")

_RULED_OUT_BY = {
    # Two captures that should match would not, and an update would meet shapes it never has.
    **dict.fromkeys(
        ("dropped_memset", "short_memset", "dropped_copy", "short_copy"), ("cuGraphExecUpdate",)
    ),
    # Work that runs late or early could find its memory or its code gone.
    **dict.fromkeys((*LEAVE_WORK_BEHIND, "swapped_operations"), (*_FREES, *_POOLS, *_CAPTURES)),
    "lost_graph_launch": _POOLS,  # the graph might allocate what later work uses
    "lost_graph_update": (*_FREES, *_POOLS),  # the old parameters might point at what is freed
    "block_twice": (*_CAPTURES, "cudaFree"),  # a graph's blocks are not freed through the shim
}


def name_of(kernel: Kernel) -> str:
    return f"{kernel.source.stem}.{kernel.name}"


def may_lie(kind: str, kernels: Iterable[Kernel], batches: Sequence[Batch]) -> bool:
    """`kernels` are all of the workload's, since late work can land in its next rounds."""
    if any(name_of(kernel) not in DATA_ONLY for kernel in kernels):
        return False
    names = {call.function.name for batch in batches for call in batch.calls}
    if any(name.startswith((*_ALWAYS, *_RULED_OUT_BY[kind])) for name in names):
        return False
    if kind == "lost_graph_update":  # an older executable could point at an earlier round's memory
        return any(name.startswith("cuGraphInstantiate") for name in names)
    return kind != "swapped_operations" or all(_can_be_held(batch.steps) for batch in batches)


def _can_be_held(steps: Sequence[Block | Call]) -> bool:
    """The shim cannot see a barrier or a step on the host, and must hold nothing across one.

    A copy that waits is to pageable memory.
    """
    return all(
        step.kind == Kind.REPEAT and _can_be_held(step.steps)
        if isinstance(step, Block)
        else step.kind == Kind.CALL and not (step.waits and "Memcpy" in step.function.name)
        for step in steps
    )
