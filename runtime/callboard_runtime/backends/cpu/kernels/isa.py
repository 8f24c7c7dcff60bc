"""What each instruction set can do, and which of them Numba compiles for."""

import enum

import attrs
import llvmlite.binding as llvm
from numba.core import codegen, config

_AVX2 = "avx2 fma f16c"
_AVX512 = f"{_AVX2} avx512f avx512bw avx512dq avx512vl"
_FEATURES = {
    "avx512-bf16": f"{_AVX512} avx512vnni avx512bf16",
    "avx512-vnni": f"{_AVX512} avx512vnni",
    "avx512": _AVX512,
    "avx-vnni": f"{_AVX2} avxvnni",
    "avx2": _AVX2,
    "neon-bf16": "neon dotprod i8mm bf16",
    "neon-dot": "neon dotprod",
    "neon": "neon",
    "portable": "",
}


class ByteDot(enum.Enum):
    """How four products of bytes are added to each 32-bit lane. See `byte_dots`."""

    PORTABLE = enum.auto()
    MADDUBS = enum.auto()
    VNNI = enum.auto()
    SDOT = enum.auto()
    SMMLA = enum.auto()


@attrs.frozen
class InstructionSet:
    name: str
    lanes: int
    """The 32-bit numbers in a register."""
    registers: int
    register_class: str | None
    """Its vector registers' letter in inline assembly."""
    byte_dot: ByteDot
    bfloat_dot: str | None
    """The intrinsic that adds two products of bfloat16s to each float32 lane."""
    float_tile: tuple[int, int]
    """The most rows of a tile, and the registers of sums that each then has."""
    byte_tile: tuple[int, int]
    packs_12_bits: bool
    """Whether bfloat16 weights are known to be quicker to unpack from 12 bits than to read."""

    def __attrs_post_init__(self) -> None:
        for rows, vectors in (self.float_tile, self.byte_tile):
            # A tile takes whole lines of 16 columns, and leaves registers for its operands.
            assert vectors * self.lanes % 16 == 0
            assert rows * vectors + min(rows, vectors) < self.registers

    @property
    def features(self) -> frozenset[str]:
        """What it needs, by LLVM's names."""
        return frozenset(_FEATURES[self.name].split())

    @property
    def is_portable(self) -> bool:
        """The portable set cannot count on fused multiply-adds or on float16 conversions."""
        return not self.features


_DPBF16PS = "llvm.x86.avx512bf16.dpbf16ps.512"
_BFDOT = "llvm.aarch64.neon.bfdot.v4f32.v8bf16"

# fmt: off
_TABLE = (
    # name       lanes registers  dot of bytes      of bfloats  float   byte    12 bits
    ("avx512-bf16", 16, 32, "v",  ByteDot.VNNI,     _DPBF16PS,  (6, 4), (6, 4), True),
    ("avx512-vnni", 16, 32, "v",  ByteDot.VNNI,     None,       (6, 4), (6, 4), True),
    ("avx512",      16, 32, "v",  ByteDot.MADDUBS,  None,       (6, 4), (6, 4), True),
    ("avx-vnni",     8, 16, "x",  ByteDot.VNNI,     None,       (6, 2), (5, 2), True),
    ("avx2",         8, 16, "x",  ByteDot.MADDUBS,  None,       (6, 2), (5, 2), True),
    ("neon-bf16",    4, 32, "w",  ByteDot.SMMLA,    _BFDOT,     (6, 4), (6, 4), False),
    ("neon-dot",     4, 32, "w",  ByteDot.SDOT,     None,       (6, 4), (6, 4), False),
    ("neon",         4, 32, "w",  ByteDot.PORTABLE, None,       (6, 4), (4, 4), False),
    ("portable",     4, 16, None, ByteDot.PORTABLE, None,       (3, 4), (2, 4), False),
)
# fmt: on
INSTRUCTION_SETS = {row[0]: InstructionSet(*row) for row in _TABLE}
"""The best of each architecture comes first."""

_ARM_PROBE = """
define void @probe(<16 x i8> %a, <16 x i8> %b, <16 x i8> %c, <4 x float> %d, ptr %out) {
  %signed = sext <16 x i8> %a to <16 x i32>
  %other = sext <16 x i8> %b to <16 x i32>
  %unsigned = zext <16 x i8> %c to <16 x i32>
  %same = mul <16 x i32> %signed, %other
  %mixed = mul <16 x i32> %signed, %unsigned
  %same_sum = call i32 @llvm.vector.reduce.add(<16 x i32> %same)
  %mixed_sum = call i32 @llvm.vector.reduce.add(<16 x i32> %mixed)
  %rounded = fptrunc <4 x float> %d to <4 x bfloat>
  store volatile i32 %same_sum, ptr %out
  store volatile i32 %mixed_sum, ptr %out
  store volatile <4 x bfloat> %rounded, ptr %out
  ret void
}
"""
_ARM_EVIDENCE = {"dotprod": "\tsdot", "i8mm": "\tusdot", "bf16": "\tbfcvt"}


def choose(triple: str, processor: str, features: str) -> InstructionSet:
    """The best set for a target, which is given as LLVM takes it."""
    if triple.startswith(("aarch64", "arm64")):
        found = _arm_features(triple, processor, features)
    else:
        found = {name[1:] for name in features.split(",") if name.startswith("+")}
    return next(each for each in INSTRUCTION_SETS.values() if each.features <= found)


def _arm_features(triple: str, processor: str, features: str) -> set[str]:
    """On Arm, LLVM lists few features or none, and knows the rest by the processor's name.

    So this compiles a function for which it would use each, and looks at what it did.
    """
    machine = llvm.Target.from_triple(triple).create_target_machine(processor, features)
    assembly = machine.emit_assembly(llvm.parse_assembly(_ARM_PROBE))
    return {"neon", *(name for name, mnemonic in _ARM_EVIDENCE.items() if mnemonic in assembly)}


codegen.initialize_llvm()
TARGET = (
    llvm.get_process_triple(),
    llvm.get_host_cpu_name() if config.CPU_NAME is None else config.CPU_NAME,
    codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES,
)
ISA = choose(*TARGET)
