"""Takes off what dmesg, the journal, syslog or /dev/kmsg put before a message, and tells who wrote it.

Fields are consumed from the left and the first unknown text ends the prefix. So another program's tag stays at the
start of the message, where it keeps any kernel line that it quotes from matching.
"""

import re

import msgspec

_COLOUR = re.compile(r"\x1b\[[0-9;]*[mK]")
_ESCAPED_NEWLINE = re.compile(r"\\x0a|#012|\n")
_CLOCK = r"\d\d:\d\d:\d\d(?:[.,]\d+)?"
_LEVEL = r"(?:emerg|alert|crit|err|warn|warning|notice|info|debug)"
_FIELD = re.compile(
    rf"""(?:
        (?P<priority>\d{{1,4}}),\d+,\d+(?:,[^;]*)?;                  # /dev/kmsg
      | <(?P<raw_priority>\d{{1,4}})>                                # dmesg -r, syslog on the wire
        (?:1\ \S+\ \S+\ kernel\ -\ -\ -)?                            # RFC 5424
      | (?P<facility>[a-z0-9]+)\ *:\ ?{_LEVEL}\ *:                   # dmesg -x
      | \[(?!drm)[^\]\d]{{0,40}}\d[^\]]{{0,60}}\]:?                  # uptime, dmesg -T, -e and -d, the caller's id
      | \d{{4}}-\d\d-\d\dT{_CLOCK}(?:Z|[+-]\d\d:?\d\d)?              # ISO 8601
      | \S+\ \d{{4}}-\d\d-\d\d\ {_CLOCK}\ [A-Z0-9+-]+                # journalctl -o short-full
      | \d{{4}}-\d\d-\d\d\ {_CLOCK}
      | [^\s:]+\ +\d\d?\ {_CLOCK}                                    # syslog, with the month in any language
      | \d+\.\d+(?=\ )                                               # journalctl -o short-unix
      | (?:[\w.-]+\ )?(?:kern\.{_LEVEL}\ )?kernel:                   # the host and the kernel's tag
    )\s*""",
    re.VERBOSE,
)
# pdsh, talosctl and grep put a host or a file name before the whole line.
_LABEL = re.compile(r"[\w./-]+:(?:\d+:)? ?")
_FIRST_USER_PRIORITY = 8


class Record(msgspec.Struct, frozen=True):
    message: str
    prefixed: bool
    # Also true where the format does not say who wrote the line.
    from_kernel: bool


class _JournalEntry(msgspec.Struct, rename={"message": "MESSAGE", "transport": "_TRANSPORT"}):
    # The journal gives text that is not UTF-8 as a list of bytes.
    message: str | list[int] | None
    transport: str = "kernel"
    facility: str = msgspec.field(default="0", name="SYSLOG_FACILITY")


def read_record(line: str) -> Record:
    """A message of several lines comes back as one, so that none of them can pose as a message of its own."""
    line = _COLOUR.sub("", line).lstrip("\ufeff\0").strip()
    if line.startswith("{") and (record := _read_journal_entry(line)):
        return record
    start = 0
    if not _FIELD.match(line) and (label := _LABEL.match(line)) and _FIELD.match(line, label.end()):
        start = label.end()
    from_kernel = True
    while field := _FIELD.match(line, start):
        priority = int(field["priority"] or field["raw_priority"] or 0)
        from_kernel &= priority < _FIRST_USER_PRIORITY and field["facility"] in (None, "kern")
        start = field.end()
    return Record(_on_one_line(line[start:]), start > 0, from_kernel)


def _read_journal_entry(line: str) -> Record | None:
    try:
        entry = msgspec.json.decode(line, type=_JournalEntry)
        text = bytes(entry.message).decode(errors="replace") if isinstance(entry.message, list) else entry.message
    except (msgspec.DecodeError, ValueError, RecursionError):
        return None
    return Record(_on_one_line(text or ""), True, entry.transport == "kernel" and entry.facility == "0")


def _on_one_line(message: str) -> str:
    return " ".join(part.strip() for part in _ESCAPED_NEWLINE.split(message)).strip()
