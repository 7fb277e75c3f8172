"""Run a program on a system that refuses user namespaces, made with a seccomp filter of its own.

    python -m tests.support.box_refusing docker|ubuntu|supervised|everything PROGRAM [ARGUMENT...]

Docker refuses `unshare`. Ubuntu's AppArmor lets it through and refuses what follows. The
third is like Docker, and has the one seccomp listener that a process may have, as LXD does.
"""

import errno
import os
import sys

UNSHARE, MOUNT = (272, 165) if os.uname().machine == "x86_64" else (97, 40)
LANDLOCK = 444
REFUSED = {"docker": [UNSHARE], "ubuntu": [MOUNT], "everything": [UNSHARE, LANDLOCK]}
REFUSED["supervised"] = [UNSHARE]


def refusing(system, *command):
    return [sys.executable, __file__, system, *map(str, command)]


if __name__ == "__main__":
    from redea.sandbox.stub import linux, seccomp  # here, since macOS collects tests too

    linux.prctl(linux.PR_SET_NO_NEW_PRIVS, 1)
    refusal = seccomp.fail(errno.EPERM)
    seccomp.install(b"".join(seccomp.when(call, refusal) for call in REFUSED[sys.argv[1]]))
    if sys.argv[1] == "supervised":
        os.set_inheritable(seccomp.listen(b""), True)
    os.execvp(sys.argv[2], sys.argv[2:])
