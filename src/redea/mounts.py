"""Tells which file systems other machines can change. Outside Linux, none counts as such."""

import os
from pathlib import Path

_MOUNTS = Path("/proc/self/mountinfo")
_SHARED = {
    *(b"nfs", b"nfs4", b"cifs", b"smb3", b"afs", b"coda"),  # from a file server
    *(b"ceph", b"lustre", b"gpfs", b"beegfs", b"pvfs2", b"panfs", b"wekafs"),  # of a cluster
    *(b"gfs2", b"ocfs2"),  # on a shared disk
    *(b"9p", b"virtiofs", b"vboxsf", b"vmhgfs", b"prl_fs", b"fakeowner"),  # of a VM's host
    b"fuse",  # what is behind it cannot be known
}


def is_shared(device: int) -> bool:
    """Return whether other machines may write to the file system with this `st_dev`."""
    try:
        mounts = _MOUNTS.read_bytes()
    except OSError:
        return False
    wanted = b"%d:%d" % (os.major(device), os.minor(device))
    for mount in map(bytes.split, mounts.splitlines()):
        if mount[2] == wanted:
            return mount[mount.index(b"-", 6) + 1].partition(b".")[0] in _SHARED
    return False
