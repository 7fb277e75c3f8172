"""A stand-in for macOS's `sandbox-exec`: python sandbox_exec.py ENFORCED -p PROFILE -D... -- ARGV

It enforces the profile's paths and ports with Landlock, as far as ENFORCED names `read`, `write`
and `connect`. The stub then takes the system for macOS, and so runs its code for that.
"""

import os
import re
import sys

from redea.sandbox.stub import landlock, linux

CONNECT_TCP, PORT_RULE = 2, 2
enforced, _, profile, *rest = sys.argv[1:]
paths = dict(word[2:].split("=", 1) for word in rest[: rest.index("--")])
argv = rest[rest.index("--") + 1 :]

writing = (landlock.REFER - 1 | landlock.REFER | landlock.TRUNCATE) & ~landlock.READING
rights = {"read": landlock.READ_FILE | landlock.READ_DIR, "write": writing}
rights = {kind: bits for kind, bits in rights.items() if kind in enforced}
rules = landlock.Ruleset.__new__(landlock.Ruleset)
rules.handled = sum(rights.values()) | landlock.REFER
attributes = linux.pack_ints(8, rules.handled, CONNECT_TCP * ("connect" in enforced))
rules.fd = linux.call("syscall", landlock.CREATE_RULESET, attributes, 16, 0)
if "write" not in enforced:
    rules.allow("/", landlock.REFER)
for kind, bits in rights.items():
    found = re.findall(rf'\((allow|deny) file-{kind}\* \S+ \(subpath \(param "(\w+)', profile)
    denied = landlock.inodes([paths[name] for verdict, name in found if verdict == "deny"])
    for path in ("/dev", "/proc", *(paths[name] for verdict, name in found if verdict == "allow")):
        rules.allow_around(path, bits, *denied)
for port in re.findall(r'remote tcp "localhost:(\d+)', profile) if "connect" in enforced else ():
    rule = linux.pack_ints(8, CONNECT_TCP, int(port))
    linux.call("syscall", landlock.ADD_RULE, rules.fd, PORT_RULE, rule, 0)
linux.prctl(linux.PR_SET_NO_NEW_PRIVS, 1)
rules.enforce()
os.execv(
    argv[0], [*argv[:-1], f"import os,sys;sys.platform='darwin';del os.memfd_create;{argv[-1]}"]
)
