"""The FleetPolicy's budgets for parts of the fleet, and its maintenance windows."""

from enum import StrEnum
from typing import Annotated, ClassVar

from msgspec import Meta

from gpufleet.api.meta import Model, doc, rule
from gpufleet.api.names import LABEL_KEY, LABEL_VALUE

MAX_ENTRIES = 32
MAX_WINDOW_SECONDS = 31 * 24 * 3600
SHARE_PATTERN = "^(100|[1-9]?[0-9])%$"
LABEL_KEY_PATTERN, LABEL_VALUE_PATTERN = f"^{LABEL_KEY}$", f"^{LABEL_VALUE}$"
# The abbreviations that a CronJob accepts.
SCHEDULE_MACROS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}


class Priority(StrEnum):
    """The order in which the budget is given out, first to last."""

    REPAIR = "Repair"
    MANUAL = "Manual"
    ROLLOUT = "Rollout"


def nodes_in(amount: int | str, gpu_nodes: int) -> int:
    """Turns a count, or a share of `gpu_nodes` such as "10%", into a count. A share rounds up."""
    return amount if isinstance(amount, int) else -(-int(amount.removesuffix("%")) * gpu_nodes // 100)


def _cron_field(value: str, special: str = "") -> str:
    term = f"(([*?]|({value})(-({value}))?)(/0?[1-9][0-9]?)?{special and '|'}{special})"
    return f"{term}(,{term})*"


_WEEKDAY = "0?[0-7]|sun|mon|tue|wed|thu|fri|sat"
_CRON_FIELDS = (
    _cron_field("[0-5]?[0-9]"),
    _cron_field("[01]?[0-9]|2[0-3]"),
    _cron_field("0?[1-9]|[12][0-9]|3[01]", "lw?"),
    _cron_field("0?[1-9]|1[0-2]|jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"),
    _cron_field(_WEEKDAY, f"[0-7]l|({_WEEKDAY})#[1-5]"),
)
_SCHEDULE_PATTERN = f"(?i)^({'|'.join(SCHEDULE_MACROS)}|{'[[:space:]]+'.join(_CRON_FIELDS)})$"
_VALID_KEYS = rule(
    ".nodeSelector",
    f"!has(self.nodeSelector) || self.nodeSelector.all(key, key.matches('{LABEL_KEY_PATTERN}'))",
    "each key must be the name of a label, such as example.com/pool",
)

_NodeSelector = Annotated[
    dict[str, Annotated[str, Meta(max_length=63, pattern=LABEL_VALUE_PATTERN)]],
    doc("The labels of the nodes that it applies to. Without any, it applies to all.", max_length=16),
]
_Priorities = Annotated[
    tuple[Priority, ...], doc("The priorities of the holds that it applies to. Without any, all.", max_length=3)
]


class NodeBudget(Model):
    """Limits how many of the selected nodes, or of those in each rack, zone or pool, are unavailable at once."""

    RULES: ClassVar = (_VALID_KEYS,)
    max_unavailable: Annotated[
        int | str,
        doc(
            "For each group: a count, or a share of its GPU nodes, rounded up.",
            # The API server finds a CEL rule on text of any length too costly for a list.
            extra_json_schema={"minimum": 0, "pattern": SHARE_PATTERN},
        ),
    ]
    node_selector: _NodeSelector = {}
    topology_key: Annotated[
        str,
        doc(
            "A node label. Each of its values is a group, and a node without it is a group of its own.",
            max_length=317,
            pattern=f"^$|{LABEL_KEY_PATTERN}",
        ),
    ] = ""
    priorities: _Priorities = ()


class Window(Model):
    """A maintenance window. A hold that any windows apply to starts only while one of them is open."""

    RULES: ClassVar = (
        rule(
            ".schedule",
            f"self.schedule.trim().matches('{_SCHEDULE_PATTERN}')",
            "must be a cron schedule of minute, hour, day, month and weekday, such as '0 22 * * SAT'",
        ),
        rule(
            ".timeZone",
            # For a name that is not in its zone data, the API server refuses the rule with "unknown time zone".
            "!has(self.timeZone) || self.timeZone != 'Local' && self.timeZone.matches('^[A-Z][-+/_A-Za-z0-9]*$') "
            "&& timestamp('2000-01-01T00:00:00Z').getHours(self.timeZone) >= 0",
            "timeZone must be a name from the tz database, such as Europe/Berlin",
        ),
        _VALID_KEYS,
    )
    schedule: Annotated[str, doc("When it opens, in cron's five fields, such as `0 22 * * SAT`.", max_length=128)]
    duration_seconds: Annotated[int, doc("How long it stays open.", ge=1, le=MAX_WINDOW_SECONDS)]
    time_zone: Annotated[str, doc("The schedule's time zone, such as Europe/Berlin.", max_length=64)] = "UTC"
    node_selector: _NodeSelector = {}
    priorities: _Priorities = ()
