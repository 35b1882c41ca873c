"""What differs from one NPU to the next: record layouts, and the names of numbers."""

from dataclasses import dataclass

import numpy as np

from feedmill.core.arrays import Array


@dataclass(frozen=True)
class Bits:
    """A field within one of a record's 16-bit words."""

    offset: int
    first: int = 0
    count: int = 16


@dataclass(frozen=True)
class Kind:
    table: str
    start_function: int
    """An end's function is one more."""
    columns: tuple[str, ...]
    fields: dict[str, Bits]
    key_fields: tuple[str, ...] = ()
    """What pairs two records, beside stream and task. Together they have at most 32 bits."""


FUNCTION, SEQUENCE, TASK_TYPE = Bits(0, 0, 6), Bits(0, 6, 4), Bits(0, 10, 6)
MAGIC, STREAM_WORD, TASK_WORD = Bits(2), Bits(4), Bits(6)
MAGIC_VALUE, TICKS_OFFSET = 0x6BD3, 8

_TIMES = ("start_time", "end_time")
TASK = Kind(
    "AcsqTask", 0, ("stream_id", "task_id", "acc_id", "task_type", *_TIMES, "task_time"), {"acc_id": Bits(18, 0, 6)}
)
SUBTASK = Kind(
    "SubtaskTime",
    34,
    ("subtask_id", "task_id", "stream_id", "subtask_type", "ffts_type", *_TIMES, "dur_time", "thread_id"),
    {"subtask_type": Bits(16, 0, 8), "subtask_id": Bits(18), "ffts_type": Bits(20, 13, 3), "thread_id": Bits(22)},
    ("subtask_id", "thread_id"),
)
BLOCK = Kind(
    "BlockLog",
    36,
    ("stream_id", "task_id", "block_id", "task_type", *_TIMES, "task_time", "core_type", "core_id"),
    {"core_type": Bits(20, 0, 1), "core_id": Bits(20, 8, 8), "block_id": Bits(26)},
    ("block_id", "core_type", "core_id"),
)
FUSION = Kind(
    "FusionTask",
    22,
    (*TASK.columns, "fusion_task_type", "mission_id", "ccu_die_id"),
    {"unit_mask": Bits(16, 0, 5), "mission_id": Bits(16, 5, 4), "acc_id": Bits(18)},
    ("unit_mask", "mission_id"),
)


def numbered(names: str, size: int) -> list[str]:
    """A number without a name, written as a dash, is its own name."""
    given = dict(enumerate(names.split(",")))
    return [name if (name := given.get(number, "-").strip()) != "-" else str(number) for number in range(size)]


SUBTASK_TYPES = numbered(
    """AIC, AIV, -, Notify Wait, Notify Record, Write Value, MIX_AIC, MIX_AIV, SDMA, Data Context,
    Invalidate Data Context, Writeback Data Context, AI_CPU, Load Context, -, DSA""",
    256,
)
FFTS_TYPES = numbered("AIC only, AIV only, Automatic Threading Mode, Manual Threading Mode, FFTS+", 8)
CORE_TYPES = ["AIC", "AIV"]
# By the unit mask, of which the highest bit counts.
FUSION_UNITS = [("UNKNOWN", "CPU", "AICPU", "AICORE", "CCU", "CCU")[mask.bit_length()] for mask in range(32)]
CCU_DIES = [{4: 0, 5: 1}.get(mask.bit_length()) for mask in range(32)]
WAITING_FOR_A_CARD = ("NOTIFY_WAIT_SQE", "Notify Wait")
WAITING_TYPES = ("EVENT_WAIT_SQE", *WAITING_FOR_A_CARD)
COMPUTING_TYPES = (
    "AI_CORE",
    "AI_CPU",
    "AIV_SQE",
    "DSA_SQE",
    "FUSION",
    "AICPU_H",
    "AICPU_D",
    "AIC",
    "AIV",
    "MIX_AIC",
    "MIX_AIV",
    "DSA",
)


@dataclass(frozen=True)
class Platform:
    record_bytes: int
    kinds: tuple[Kind, ...]
    task_types: list[str]
    is_v6: bool = False
    """Then a task id has 32 bits, and only the host knows its stream."""

    def is_among(self, types: Array, names: tuple[str, ...]) -> Array:
        """`types` counts the task types, and after those the subtask types."""
        return np.isin(self.task_types + SUBTASK_TYPES, names)[types]


_BEFORE_V6 = Platform(
    64,
    (TASK, SUBTASK),
    numbered(
        """AI_CORE, AI_CPU, AIV_SQE, PLACE_HOLDER_SQE, EVENT_RECORD_SQE, EVENT_WAIT_SQE, NOTIFY_RECORD_SQE,
        NOTIFY_WAIT_SQE, WRITE_VALUE_SQE, VQ6_SQE, TOF_SQE, SDMA_SQE, VPC_SQE, JPEGE_SQE, JPEGD_SQE, DSA_SQE,
        ROCCE_SQE, PCIE_DMA_SQE, HOST_CPU_SQE, CDQM_SQE, C_CORE_SQE""",
        64,
    ),
)
_V6 = Platform(
    32,
    (TASK, BLOCK, FUSION),
    numbered(
        """AI_CORE, AIV_SQE, FUSION, PLACE_HOLDER_SQE, AICPU_H, AICPU_D, NOTIFY_RECORD_SQE, NOTIFY_WAIT_SQE,
        WRITE_VALUE_SQE, UBDMA, ASYNCDMA, SDMA_SQE, VPC_SQE, JPEGE_SQE, JPEGD_SQE, CMO_SQE, CCU_SQE, -, -, -,
        CONDITION_SQE, END_SQE""",
        64,
    ),
    is_v6=True,
)
PLATFORMS = dict.fromkeys(("5", "7", "8", "11"), _BEFORE_V6) | dict.fromkeys(("15", "16"), _V6)
