"""What a model costs: as the settings say, else as a rule says, else as the bundled table does.

The table has a line for each model, so that finding one is a search of bytes and parses no other.
"""

import re
import time

import msgspec

from redea.inference.profile import Price, Profile
from redea.inference.rules import DATA
from redea.inference.settings import MODEL, PRICE
from redea.settings.declare import Settings

TABLE = DATA / "prices.tsv"
SOURCE = "prices.tsv, from genai-prices"
FREE = Price(input=0, output=0)


class Entry(msgspec.Struct, array_like=True):
    window: int | None
    prices: list[tuple[str, Price]]  # each with the day on which it starts, earliest first


def price_of(profile: Profile, settings: Settings) -> Price | None:
    found = find_price(profile, settings)
    return found[0] if found else None


def find_price(profile: Profile, settings: Settings) -> tuple[Price, str] | None:
    """The price, and where it comes from."""
    chosen = settings[MODEL] in (None, profile.provider, f"{profile.provider}/{profile.model}")
    if chosen and (price := settings[PRICE]):
        return price, f"setting {PRICE.key}"
    if profile.price:
        return profile.price, "a rule"
    if profile.embedded:
        return FREE, "an embedded model"
    entry = _entry(profile)
    today = time.strftime("%Y-%m-%d", time.gmtime())
    current = [price for start, price in entry.prices if start <= today] if entry else []
    return (current[-1], SOURCE) if current else None


def listed_window(profile: Profile) -> int | None:
    entry = _entry(profile)
    return entry.window if entry else None


def _entry(profile: Profile) -> Entry | None:
    if not profile.price_list:
        return None
    table, model = TABLE.read_bytes(), profile.model.lower()
    for name in (model, re.sub(r"-20\d\d-?\d\d-?\d\d$", "", model)):  # a dated snapshot
        key = f"\n{profile.price_list}\t{name}\t".encode(errors="replace")
        if (start := table.find(key)) >= 0:
            line = table[start + len(key) : table.index(b"\n", start + len(key))]
            return msgspec.json.decode(line, type=Entry)
    return None
