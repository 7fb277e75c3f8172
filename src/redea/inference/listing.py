"""What the bundled table says of a model. scripts/update_models.py writes that table."""

import re
import time
from functools import cache

import msgspec

from redea.inference.profile import Effort, Known, Price
from redea.inference.rules import DATA, plain_name

TABLE = DATA / "models.tsv"


class Listing(msgspec.Struct, frozen=True, omit_defaults=True):
    """One line of the table. None means that no source says."""

    window: int | None = None
    max_output: int | None = None
    efforts: tuple[Effort, ...] | None = None
    vision: Known | None = None
    retires: str | None = None  # the day, as YYYY-MM-DD
    successor: str | None = None
    prices: tuple[tuple[str, Price], ...] = ()  # each with its first day, earliest first

    def price_on(self, day: str) -> Price | None:
        return next((price for start, price in reversed(self.prices) if start <= day), None)

    def is_retired_on(self, day: str) -> bool:
        return self.retires is not None and self.retires <= day


def today() -> str:
    return time.strftime("%Y-%m-%d", time.gmtime())


@cache
def listing_of(price_list: str | None, model: str) -> Listing:
    """Find a model by searching the table's bytes, and parse only its line."""
    table, model = TABLE.read_bytes() if price_list else b"", model.lower()
    undated = re.sub(r"-20\d\d-?\d\d-?\d\d$", "", plain_name(model))
    for name in (model, undated):
        key = f"\n{price_list}\t{name}\t".encode(errors="replace")
        if (start := table.find(key)) >= 0:
            line = table[start + len(key) : table.index(b"\n", start + len(key))]
            return msgspec.json.decode(line, type=Listing)
    return Listing()
