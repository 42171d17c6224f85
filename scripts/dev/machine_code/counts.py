"""What a listing says of a kernel and of its steady loop. These are counts, and no measure of speed."""

import re
from dataclasses import dataclass

PROCESSORS = 132
WGMMA = ["HGMMA", "QGMMA"]
INTEGER = re.compile(r"U?(IADD3|IMAD(?!\.MOV)|LEA|LOP3|SHF|IMNMX|IABS)|VIADD|VIMNMX")
INSTRUCTION = re.compile(r"/\*(\w{4,})\*/\s+(?:@\S+ )?\s*(\S+)([^;]*);.*\n\s*/\* (0x\w{16})")


@dataclass(frozen=True)
class Instruction:
    address: int
    opcode: str
    operands: str
    # The upper half of its encoding, which names the scoreboards that it sets and awaits.
    upper: int

    def awaits(self, load: "Instruction") -> bool:
        return bool((self.upper >> 52 & 0b111111) >> (load.upper >> 46 & 0b111) & 1)

    def is_a(self, *names: str) -> bool:
        return self.opcode.split(".")[0] in names

    def matrix_work(self) -> int:
        """How many `mma.sync` would do what its warp does. A warp has 16 of a `wgmma`'s rows."""
        return int(self.opcode.split("x")[1]) // 8 if self.is_a(*WGMMA) else int(self.is_a("HMMA"))

    def target(self) -> int:
        return int(self.operands.split()[-1], 16)

    def bytes(self) -> int:
        bits = re.search(r"\.[US]?(8|16|64|128)\b", self.opcode)
        return int(bits[1]) // 8 if bits else 4


@dataclass(frozen=True)
class Counts:
    spilled: int
    spills_in_loop: int
    has_matrix_instructions: bool
    summary: str
    warps: int = 0
    # In the steady loop, for each matrix instruction, or with none for each multiply-add.
    instructions: float = 0
    integers: float = 0
    # The share of those that come between the step's first load and the first wait for one.
    overlap: float = 0
    narrowest_load: int = 0
    # Bytes that a processor has asked for when its warps first wait.
    in_flight: int = 0
    has_wgmma: bool = False


def without_sleeps(loop: list[Instruction]) -> list[Instruction]:
    """Leaves out the polling that a wait jumps over if its copy has landed."""
    skipped: set[Instruction] = set()
    for jump in (it for it in loop if it.is_a("BRA")):
        between = [it for it in loop if jump.address < it.address < jump.target()]
        if any(it.is_a("NANOSLEEP") for it in between) and not any(it.is_a("BAR") for it in between):
            skipped.update(between)
    return [it for it in loop if it not in skipped]


def steady_loop(code: list[Instruction]) -> list[Instruction]:
    """Of the loops that compute and load, the one with the fewest barriers and instructions for its arithmetic."""
    names = ["HMMA", *WGMMA] if any(it.matrix_work() for it in code) else ["FFMA", "FADD", "FMNMX"]

    def count(loop: list[Instruction], *names: str) -> int:
        return sum(it.is_a(*names) for it in loop)

    def overhead(loop: list[Instruction]) -> tuple[float, float]:
        return count(loop, "BAR") / count(loop, *names), len(loop) / count(loop, *names)

    # A jump back from beyond the last exit ends a wait that the assembler moved out of line.
    end = max(it.address for it in code if it.is_a("EXIT"))
    jumps = [it for it in code if it.is_a("BRA") and it.target() < it.address < end]
    bodies = [[it for it in code if jump.target() <= it.address <= jump.address] for jump in jumps]
    # Where another warp loads, a wait for its copies stands for the loads.
    loads = ["LDG", "LDGSTS", "UTMALDG", "SYNCS"]
    loops = [without_sleeps(it) for it in bodies if count(it, *names) and count(it, *loads)]
    return min(loops, key=overhead, default=[])


def until_first_wait(loop: list[Instruction]) -> list[Instruction]:
    """From the first load into registers to the first instruction that needs one of them."""
    start = next((nth for nth, it in enumerate(loop) if it.is_a("LDG")), None)
    stretch: list[Instruction] = []
    for it in [] if start is None else loop[start:] + loop[:start]:
        if any(it.awaits(load) for load in stretch if load.is_a("LDG")):
            break
        stretch.append(it)
    return stretch


def of_sass(listing: str, cubes: int, threads: int, shared: int) -> Counts:
    registers, stack = (int(re.findall(rf"{label}:(\d+)", listing)[0]) for label in ("REG", "STACK"))
    code = [
        Instruction(int(at, 16), name, rest, int(upper, 16)) for at, name, rest, upper in INSTRUCTION.findall(listing)
    ]
    # Each of four schedulers has 512 registers a lane, given out in eights. The driver keeps 1 KiB for each cube.
    planes = -(-threads // 32)
    resident = min(min(64, 4 * (512 // (-(-registers // 8) * 8))) // planes, (228 << 10) // (shared + 1024), 32)
    summary = f"{registers} registers, {stack} B spilled, {resident * planes} warps an SM"
    loop = steady_loop(code)
    matrix = sum(it.matrix_work() for it in loop)
    stretch, copies = until_first_wait(loop), [it for it in loop if it.is_a("LDGSTS", "UTMALDG", "SYNCS")]
    loads = [it.bytes() for it in loop if it.is_a("LDG", "LDGSTS")]
    asked = sum(it.bytes() for it in stretch if it.is_a("LDG"))
    in_flight = int(asked * threads * min(resident, cubes / PROCESSORS))
    each = len(loop) / max(matrix or sum(it.is_a("FFMA") for it in loop), 1)
    integers = sum(bool(INTEGER.match(it.opcode)) for it in loop) / max(matrix, 1)
    overlap = 1 if copies else sum(it.matrix_work() for it in stretch) / max(matrix, 1)
    if matrix:
        summary += f"; {each:.2f} instructions for each of {matrix} matrix ones, {integers:.2f} integer"
        summary += "; asynchronous loads" if copies else f"; loads overlap {overlap:.0%}"
    elif loop:
        summary += (
            f"; {len(loop)} instructions a step; loads of {min(loads)} B, {in_flight / 1024:.0f} KiB in flight an SM"
        )
    return Counts(
        stack,
        sum(it.is_a("LDL", "STL") for it in loop),
        matrix > 0,
        summary,
        resident * planes,
        each,
        integers,
        overlap,
        min(loads, default=16),
        in_flight,
        any(it.is_a(*WGMMA) for it in loop),
    )


def of_rdna(listing: str) -> Counts:
    statistics = {name: int(value) for name, value in re.findall(r"^([\w -]+): (\d+)$", listing, re.MULTILINE)}
    spilled = statistics["Spilled VGPRs"] + statistics["Scratch size"]
    matrix = listing.count("v_wmma")
    return Counts(
        spilled,
        spilled,
        matrix > 0,
        f"{statistics['VGPRs']} registers, {spilled} spilled, {matrix} matrix instructions",
    )
