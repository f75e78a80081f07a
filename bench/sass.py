"""Reading NVIDIA's machine code, as `cuobjdump -sass` prints it."""

import re
from typing import NamedTuple

_MOST_GROUPS = 8  # no wait leaves this many in flight, so counting further would only repeat states


class Instruction(NamedTuple):
    address: int
    predicate: str
    opcode: str  # with its modifiers, as in "LDS.128"
    operands: list[str]

    @property
    def name(self) -> str:
        return self.opcode.partition(".")[0]

    @property
    def target(self) -> int:
        """Where a branch goes."""
        return int(self.operands[-1].split()[-1], 16)

    def __str__(self) -> str:
        return f"{self.address:#06x} {self.opcode} {', '.join(self.operands)}"


def parse(text: str) -> list[Instruction]:
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(@\S+)?\s*([A-Z][\w.]*)([^;]*);", text)
    return [
        Instruction(int(address, 16), predicate, opcode, [operand.strip() for operand in operands.split(",")])
        for address, predicate, opcode, operands in lines
    ]


def product_loops(code: list[Instruction]) -> list[list[Instruction]]:
    """One trip through each innermost loop that holds a product."""
    loops = [(jump.target, jump.address) for jump in code if jump.name == "BRA" and jump.target < jump.address]
    bodies = {loop: [line for line in code if loop[0] <= line.address <= loop[1]] for loop in loops}
    bodies = {loop: body for loop, body in bodies.items() if any("MMA" in line.name for line in body)}
    return [
        _usual_path(body)
        for (first, last), body in bodies.items()
        if not any(first <= other[0] and other[1] <= last and other != (first, last) for other in bodies)
    ]


def _usual_path(body: list[Instruction]) -> list[Instruction]:
    """The way with the fewest exponentials and calls, which is the one that the default scale takes."""
    paths: dict[int, tuple[int, list[Instruction]]] = {}  # from each address to the end
    following: tuple[int, list[Instruction]] = (0, [])
    for line in reversed(body):
        ways = [paths[line.target]] if line.name == "BRA" and line.target in paths else []
        if not ways or line.predicate or len(line.operands) > 1:
            ways.append(following)
        cost, rest = min(ways, key=lambda way: way[0])
        following = paths[line.address] = cost + (line.name in ("MUFU", "CALL")), [line, *rest]
    return following[1]


def loads_ahead(loop: list[Instruction]) -> bool:
    """Whether the loop copies tiles asynchronously, and every wait for them leaves later ones in flight."""
    waits = [int(line.operands[1], 16) for line in loop if line.name == "DEPBAR"]
    return any(line.name == "LDGSTS" for line in loop) and min(waits, default=0) > 0


def overwritten_operands(code: list[Instruction]) -> list[str]:
    """Each `wgmma` (HGMMA) whose left operand's registers are written, on some path, before a wait retires it.

    The instruction reads those registers asynchronously, so the product is then wrong whenever it runs late.
    """
    index_of = {line.address: index for index, line in enumerate(code)}
    findings = []
    for start, product in enumerate(code):
        operand = _registers(product.operands[1], 4) if product.name == "HGMMA" else set()
        # A state is a place, and how many groups have been committed from this product on, its own included.
        todo, seen = [(start, 0)] if operand else [], set()
        while todo:
            index, commits = state = todo.pop()
            line = code[index]
            if state in seen or _retires(line, commits):
                continue
            seen.add(state)
            if operand & _written(line):
                findings.append(f"{line} overwrites the operand of {product}")
                break
            commits = min(commits + (line.name == "HGMMA" and "gsb0" in line.operands), _MOST_GROUPS)
            if line.name == "BRA":
                todo.append((index_of[line.target], commits))
            if line.name not in ("BRA", "EXIT", "RET") or line.predicate or len(line.operands) > 1:
                todo.append((index + 1, commits))
    return findings


def _retires(line: Instruction, commits: int) -> bool:
    """A wait names how many of the latest groups may stay in flight."""
    return line.opcode.startswith("WARPGROUP.DEPBAR") and not line.predicate and int(line.operands[1], 16) < commits


def _written(line: Instruction) -> set[int]:
    """The registers of the first operand that is not a predicate. Stores begin with an address, and so write none."""
    results = [operand for operand in line.operands[:2] if not re.fullmatch(r"P[\dT]", operand)]
    if not results or (line.name not in ("SHFL", "LOP3") and results[0] != line.operands[0]):
        return set()
    modifiers = line.opcode.split(".")[1:]
    if line.name == "HGMMA":  # a 64×N accumulator over 128 threads
        width = int(modifiers[0].split("x")[1]) // 2
    elif line.name == "HMMA" or {"128", "4"} & set(modifiers):
        width = 4
    else:
        width = 2 if line.name == "CS2R" or {"64", "2", "WIDE"} & set(modifiers) else 1
    return _registers(results[0], width)


def _registers(operand: str, width: int) -> set[int]:
    first = re.match(r"-?R(\d+)", operand)
    return set(range(int(first[1]), int(first[1]) + width)) if first else set()
