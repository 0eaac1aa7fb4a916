"""A shared library that sets variables in each process that loads it, and does nothing else.

CDI can set variables only from its spec, which any user of the host may read. A file can be mounted from a private
directory instead. Nodes have no compiler, and the library is only a few calls of `putenv`, so it is laid out here.
"""

import struct
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from gpufleet.api.errors import FleetError

# The file is mapped twice: to be run at 0, and to be written here. This is also the largest size of a page.
_WRITABLE = 0x10000
_NAMES = b"\0putenv\0libc.so.6\0"
_PT_LOAD, _PT_DYNAMIC, _PT_GNU_STACK = 1, 2, 0x6474E551
_READ_RUN, _READ_WRITE = 5, 6
_GLOBAL_FUNCTION = 0x12
_HEADER, _SEGMENT = struct.Struct("<16sHHIQQQIHHHHHH"), struct.Struct("<IIQQQQQQ")
_SYMBOL, _RELOCATION, _TAG = struct.Struct("<IBBHQQ"), struct.Struct("<QQq"), struct.Struct("<qQ")


def _x86_64(start: int, putenv: int, strings: Sequence[int]) -> bytes:
    code = b"\x50"  # push rax, which aligns the stack
    for string in strings:
        code += b"\x48\x8d\x3d" + struct.pack("<i", string - (start + len(code) + 7))  # lea rdi, [string]
        code += b"\xff\x15" + struct.pack("<i", putenv - (start + len(code) + 6))  # call [putenv]
    return code + b"\x58\xc3"  # pop rax; ret


def _aarch64(start: int, putenv: int, strings: Sequence[int]) -> bytes:
    words = [0xA9BF7BFD]  # stp x29, x30, [sp, -16]!
    for string in strings:
        here = start + 4 * len(words)
        words.append(0x10000000 | (string - here) % 4 << 29 | (string - here) // 4 << 5)  # adr x0, string
        words.append(0x58000010 | (putenv - here - 4) // 4 << 5)  # ldr x16, putenv
        words.append(0xD63F0200)  # blr x16
    words += [0xA8C17BFD, 0xD65F03C0]  # ldp x29, x30, [sp], 16; ret
    return struct.pack(f"<{len(words)}I", *words)


class _Processor(NamedTuple):
    elf_machine: int
    glob_dat: int  # the relocation that stores a symbol's address
    assemble: Callable[[int, int, Sequence[int]], bytes]


_PROCESSORS = {"x86_64": _Processor(62, 6, _x86_64), "aarch64": _Processor(183, 1025, _aarch64)}


def setting_variables(variables: Mapping[str, str], machine: str) -> bytes:
    """An ELF file for the processor that `platform.machine()` calls `machine`."""
    if machine not in _PROCESSORS:
        raise FleetError(f"pooled GPUs can be used on {' and '.join(_PROCESSORS)}, not on {machine}")
    processor = _PROCESSORS[machine]
    file = bytearray(_HEADER.size + 4 * _SEGMENT.size)

    def add(content: bytes) -> int:
        start = len(file)
        file.extend(content + bytes(-len(content) % 8))
        return start

    putenv = _WRITABLE + add(bytes(8))
    # Some programs write into the strings of their environment.
    strings = [_WRITABLE + add(f"{name}={value}\0".encode()) for name, value in variables.items()]
    tags = {
        1: _NAMES.index(b"libc"),  # NEEDED, so that the C library has set the environment up by then
        4: add(struct.pack("<5I", 1, 2, 0, 0, 0)),  # HASH: one bucket, with nothing to find
        5: add(_NAMES),  # STRTAB
        6: add(bytes(_SYMBOL.size) + _SYMBOL.pack(_NAMES.index(b"putenv"), _GLOBAL_FUNCTION, 0, 0, 0, 0)),  # SYMTAB
        7: add(_RELOCATION.pack(putenv, 1 << 32 | processor.glob_dat, 0)),  # RELA
        8: _RELOCATION.size,  # RELASZ
        9: _RELOCATION.size,  # RELAENT
        10: len(_NAMES),  # STRSZ
        11: _SYMBOL.size,  # SYMENT
        12: add(processor.assemble(len(file), putenv, strings)),  # INIT
        0: 0,
    }
    table = b"".join(_TAG.pack(*each) for each in tags.items())
    dynamic, size = add(table), len(file)
    if size > _WRITABLE:
        raise FleetError(f"the variables {', '.join(variables)} take more than {_WRITABLE} bytes")
    headers = [
        _HEADER.pack(
            b"\x7fELF\2\1\1",
            3,
            processor.elf_machine,
            1,
            0,
            _HEADER.size,
            0,
            0,
            _HEADER.size,
            _SEGMENT.size,
            4,
            0,
            0,
            0,
        ),
        _SEGMENT.pack(_PT_LOAD, _READ_RUN, 0, 0, 0, size, size, _WRITABLE),
        _SEGMENT.pack(_PT_LOAD, _READ_WRITE, 0, _WRITABLE, _WRITABLE, size, size, _WRITABLE),
        _SEGMENT.pack(_PT_DYNAMIC, _READ_WRITE, dynamic, _WRITABLE + dynamic, 0, len(table), len(table), 8),
        _SEGMENT.pack(_PT_GNU_STACK, _READ_WRITE, 0, 0, 0, 0, 0, 16),
    ]
    file[: sum(map(len, headers))] = b"".join(headers)
    return bytes(file)
