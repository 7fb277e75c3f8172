import re

from hypothesis import given, settings
from hypothesis import strategies as st

from redea.redaction import finding

NAMES = st.from_regex(re.compile(finding._USUAL, re.VERBOSE | re.ASCII), fullmatch=True)


@settings(max_examples=1000, deadline=None, derandomize=True, database=None)
@given(NAMES)
def test_the_quick_search_finds_each_file_that_the_slow_one_does(tail):
    folder, _, name = (path := f"/work/{tail}").rpartition("/")
    if name:
        found = finding.files_that_usually_hold_secrets(folder, [name])
        assert bool(found) == finding.usually_holds_secrets(path)
