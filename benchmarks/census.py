"""What becomes of real repositories' set-ups: python -m benchmarks.census FOLDER...

It lists what `redea doctor` would, with an empty home. No hook or server runs.
"""

import sys
import tempfile
from collections import Counter
from pathlib import Path

from redea.config.inventory import inventory
from redea.config.loading import configure
from redea.config.paths import find_paths


def main():
    states, reasons = Counter(), Counter()
    with tempfile.TemporaryDirectory() as home:
        paths = find_paths({"HOME": home})
        for folder in (str(Path(given).resolve()) for given in sys.argv[1:]):
            items = inventory(paths, configure(paths, {}, folder, {}, []), folder)
            states += (own := Counter(item.state for item in items))
            reasons += Counter(item.why for item in items if item.state == "not supported")
            print(f"{Path(folder).name}: {dict(own)}")
    for reason, number in reasons.most_common():
        print(f"{number} not supported: {reason}")
    usable = 1 - states["not supported"] / states.total()
    print(f"{states.total():,} items, {dict(states)}: {usable:.1%} are used or wait for trust.")


if __name__ == "__main__":
    main()
