"""The table of checks."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from .problems import Bench, attention, functions, narrow, product, product_by_tma

RIGHT, WRONG = "right", "wrong"


@dataclass(frozen=True)
class Case:
    name: str
    card: str
    run: Callable[[Bench], bool]
    # The instructions that the case is about. It fails if Triton no longer emits them.
    instructions: tuple[str, ...]
    # RIGHT, WRONG or the kind of the driver's first finding.
    outcome: str = RIGHT
    # A regular expression over the PTX, and its replacement.
    fault: tuple[str, str] | None = None

    def planting(self, name: str, pattern: str, replacement: str, outcome: str) -> "Case":
        return replace(self, name=f"planted: {name}", fault=(pattern, replacement), outcome=outcome)


def multiplies(card: str, element: str, layout: str, *instructions: str) -> Case:
    return Case(f"{element} {layout} product", card, partial(product, element=element, layout=layout), instructions)


def by_tma(card: str, side: int, splits: int, *instructions: str) -> Case:
    name = f"TMA product, swizzle of {2 * side} bytes, K in {splits}"
    return Case(name, card, partial(product_by_tma, side=side, splits=splits), ("cp.async.bulk.tensor", *instructions))


MMA = multiplies("a100", "fp16", "NN", "mma.sync.aligned.m16n8k16", "ldmatrix", "cp.async.cg")
WGMMA = multiplies("h100", "fp16", "NN", "wgmma.mma_async")
TMA = by_tma("h100", 64, 1, "wgmma.mma_async", "stmatrix")
REDUCE = by_tma("h100", 32, 3, "cp.reduce.async.bulk.tensor")

SOUND = [
    MMA,
    WGMMA,
    TMA,
    REDUCE,
    multiplies("a100", "bf16", "TT", "mma.sync.aligned.m16n8k16"),
    multiplies("a100", "fp32", "NT", "mma.sync.aligned.m16n8k8"),
    multiplies("rtx4090", "fp8e4nv", "NT", "mma.sync.aligned.m16n8k32", "e4m3"),
    multiplies("rtx4090", "fp8e5", "NT", "mma.sync.aligned.m16n8k32", "e5m2"),
    multiplies("h100", "bf16", "TT", "wgmma.mma_async"),
    multiplies("h100", "fp32", "NT", "wgmma.mma_async", "tf32"),
    multiplies("h100", "fp8e4nv", "NT", "wgmma.mma_async", "e4m3"),
    multiplies("h100", "fp8e5", "NT", "wgmma.mma_async", "e5m2"),
    by_tma("h100", 16, 1, "wgmma.mma_async"),
    by_tma("rtx5090", 64, 1, "mma.sync"),
    Case("attention", "a100", attention, ("mma.sync", "shfl.sync")),
    Case("attention", "h100", attention, ("wgmma.mma_async", "shfl.sync")),
    Case("libdevice in f32", "t4", partial(functions, element="fp32"), ("ld.local",)),
    Case("libdevice in f64", "a100", partial(functions, element="fp64"), ("call.uni",)),
    Case("f32 to e4m3", "rtx4090", partial(narrow, element="fp8e4nv"), ("cvt.rn.satfinite.e4m3x2",)),
    Case("f32 to e5m2", "rtx4090", partial(narrow, element="fp8e5"), ("cvt.rn.satfinite.e5m2x2",)),
]

STORE = r"(st\.global\S* \[ %rd\d+ \+ )0"

PLANTED = [
    MMA.planting("no transposition", r"\.trans", "", WRONG),
    MMA.planting("no barriers", r"(bar|barrier)\.sync\s+0;", "", "unwritten read"),
    MMA.planting("a short wait for copies", r"cp\.async\.wait_group\s+\d", "cp.async.wait_group 7", "missing wait"),
    MMA.planting("no copies", r"cp\.async\.cg[^;]*;", "", "unwritten read"),
    MMA.planting("a store past the end", STORE, r"\g<1>16", "out of bounds"),
    MMA.planting("a misaligned store", STORE, r"\g<1>4", "misaligned"),
    MMA.planting("one store for all", r"\bret;", "bar.sync 0; st.shared.b32 [global_smem], %tid.x; ret;", "race"),
    MMA.planting(
        "half a warp", r"\bldmatrix", "{ .reg .pred p; setp.ge.u32 p, %laneid, 16; @p exit; } ldmatrix", "partial warp"
    ),
    MMA.planting("an unknown opcode", r"\bret;", "frobnicate; ret;", "unsupported"),
    WGMMA.planting("no fence before wgmma", r"wgmma\.fence[^;]*;", "", "missing fence"),
    WGMMA.planting("no last wait for wgmma", r"(wgmma\.wait_group\S*) 0", r"\1 1", "missing wait"),
    TMA.planting("a stage reused too early", r"(wgmma\.wait_group\S*) 1", r"\1 2", "missing wait"),
    TMA.planting("too many bytes expected", r"(expect_tx[^;]*), \d+;", r"\1, 65536;", "deadlock"),
    TMA.planting("no wait for TMA", r"mbarrier\.try_wait\S* (\w+),[^;]*;", r"mov.pred \1, 1;", "missing wait"),
    REDUCE.planting("no proxy fence", r"fence\.proxy\.async[^;]*;", "", "missing fence"),
    REDUCE.planting("no wait for the reduction", r"cp\.async\.bulk\.wait_group[^;]*;", "", "missing wait"),
]

CASES = SOUND + PLANTED
