"""The Python around a graph: what forward reads becomes guards, and what it writes is done again.

While forward is captured, `events.py` reports its loads and stores, and `watch.py` follows them
through the user's objects (`holders.py`) into a `ledger.py`. The result is a `surroundings.py`:
`guards.py` and `structure.py` before each call, `writes.py` and `deferred.py` after it.
`onlooking.py` checks the hooks that run then, and `glance.py` makes both checks quick. `numbers.py`
has numbers on a schedule, `shadows.py` hides stand-ins from the built-in functions, and `kept.py`
has the state of code that isn't traced. `undoing.py` runs code and undoes its writes, and
`reach.py` finds the modules that code could use.
"""

from fxmeta.state.bytecode import ANY, is_about_to_raise, mentions, names_in
from fxmeta.state.deferred import (
    HookCall,
    are_identical,
    code_of,
    replaces,
    source_of,
    wants_gradient,
)
from fxmeta.state.events import is_library
from fxmeta.state.guards import Change, Form, Guards, is_same, keys_name, shown
from fxmeta.state.holders import (
    ATTRIBUTES,
    CELL,
    ENTRIES,
    GENERATOR,
    ITEMS,
    KEYS,
    MEMBERS,
    MISSING,
    Holder,
    StateSlot,
    is_atom,
)
from fxmeta.state.kept import KeptState, Visits, current_visits, has_history, visiting
from fxmeta.state.ledger import Actor
from fxmeta.state.numbers import (
    Counted,
    Result,
    Scheduled,
    Tape,
    can_be_scheduled,
    fixed,
    is_scheduled,
)
from fxmeta.state.reach import modules_reached
from fxmeta.state.rehearsal import Rehearsal
from fxmeta.state.structure import Structure
from fxmeta.state.surroundings import Reading, Surroundings
from fxmeta.state.undoing import dry_run
from fxmeta.state.watch import Watch, running_watch
from fxmeta.state.writes import Packed, Path, Reference, Write, parts_of, write_of, write_since

__all__ = [
    "ANY",
    "ATTRIBUTES",
    "CELL",
    "ENTRIES",
    "GENERATOR",
    "ITEMS",
    "KEYS",
    "MEMBERS",
    "MISSING",
    "Actor",
    "Change",
    "Counted",
    "Form",
    "Guards",
    "Holder",
    "HookCall",
    "KeptState",
    "Packed",
    "Path",
    "Reading",
    "Reference",
    "Rehearsal",
    "Result",
    "Scheduled",
    "StateSlot",
    "Structure",
    "Surroundings",
    "Tape",
    "Visits",
    "Watch",
    "Write",
    "are_identical",
    "can_be_scheduled",
    "code_of",
    "current_visits",
    "dry_run",
    "fixed",
    "has_history",
    "is_about_to_raise",
    "is_atom",
    "is_library",
    "is_same",
    "is_scheduled",
    "keys_name",
    "mentions",
    "modules_reached",
    "names_in",
    "parts_of",
    "replaces",
    "running_watch",
    "shown",
    "source_of",
    "visiting",
    "wants_gradient",
    "write_of",
    "write_since",
]
