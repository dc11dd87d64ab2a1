"""Where tests put temporary files that have special needs."""

import os
import shutil
import tempfile
from pathlib import Path


def memory_folder():
    """A folder in memory, if one has room and lets programs run."""
    shared = Path("/dev/shm")
    if not os.access(shared, os.W_OK) or os.statvfs(shared).f_flag & os.ST_NOEXEC:
        return None
    return shared if shutil.disk_usage(shared).free > 8 * 2**30 else None


def socket_folder():
    """A folder whose path is short, since that of a Unix socket may have only about 100 bytes."""
    usual = tempfile.gettempdir()
    return usual if len(os.fsencode(usual)) <= 50 else "/tmp"
