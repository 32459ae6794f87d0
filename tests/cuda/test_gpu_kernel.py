"""The copy kernel's own text, run by an interpreter for the few instructions that it has.

The stand-in driver does that kernel's work in C, so this is the only check of it without a GPU.
"""

import ctypes
import re
import struct

import pytest
from gpu_kit import Memory, driver, stand_in

from harness import only, pattern

THREADS = 256

OPERATIONS = {
    "mov": lambda a: a,
    "cvt": lambda a: a,
    "add": lambda a, b: a + b,
    "mul": lambda a, b: a * b,
    "and": lambda a, b: a & b,
    "or": lambda a, b: a | b,
    "shl": lambda a, b: a << b,
    "selp": lambda a, b, chosen: a if chosen else b,
    "setp.eq": lambda a, b: a == b,
    "setp.ge": lambda a, b: a >= b,
}


def parse(text):
    program, labels = [], {}
    for line in map(str.strip, text.partition("{")[2].splitlines()):
        if line.endswith(":"):
            labels[line[:-1]] = len(program)
        elif line.endswith(";") and not line.startswith("."):
            guard, name, operands = re.fullmatch(r"(?:@(\S+) )?(\S+?)(?: (.*))?;", line).groups()
            program.append((guard, name, re.sub("[{}]", "", operands or "").split(", ")))
    return program, labels


def run_thread(program, labels, memory, written, registers):
    def value(operand):
        words = operand.strip("[]").split("+")
        return sum(registers[word] if word in registers else int(word) for word in words) % 2**64

    at = 0
    while True:
        guard, name, operands = program[at]
        at += 1
        verb = name.rpartition(".")[0] if name.startswith("setp") else name.partition(".")[0]
        if guard and not registers[guard]:
            continue
        if verb == "ret":
            return
        if verb == "bra":
            at = labels[operands[0]]
        elif name.startswith("ld.param"):
            registers[operands[0]] = value(operands[1])
        elif verb in ("ld", "st"):
            place, *values = operands if verb == "st" else (operands[-1], *operands[:-1])
            layout = struct.Struct(f"<{len(values)}{'B' if name.endswith('u8') else 'Q'}")
            address = value(place)
            assert address % layout.size == 0, f"{name} is misaligned"
            if verb == "ld":
                registers.update(zip(values, layout.unpack_from(memory, address), strict=True))
            else:
                layout.pack_into(memory, address, *map(value, values))
                written += range(address, address + layout.size)
        else:
            registers[operands[0]] = OPERATIONS[verb](*map(value, operands[1:])) % 2**64


@stand_in
@only("shm")
@pytest.mark.parametrize("size", [1, 16, 300, 4401])
def test_kernel_copies_each_byte_of_each_row_once(pair, size):
    pair[0].send(Memory(1)).wait()
    program = parse(ctypes.c_char_p.in_dll(driver(), "stand_in_kernel").value.decode())
    rows = [(16384, 1024, size), (32768 + 8, 1024, size), (49152, 1024 + 1, size)]
    memory, written = bytearray(pattern(65536)), []
    struct.pack_into("<9Q", memory, 64, *(number for row in rows for number in row))
    expected = bytearray(memory)
    for block, (to, source, _) in enumerate(rows):
        expected[to : to + size] = expected[source : source + size]
        for thread in range(THREADS):
            run_thread(*program, memory, written, {"rows": 64, "%ctaid.x": block, "%tid.x": thread})
    assert memory == expected
    assert sorted(written) == [at for to, _, _ in rows for at in range(to, to + size)]
