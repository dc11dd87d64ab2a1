"""Where the `agentpool` command is, for the settings of editors, which may not have the shell's PATH."""

import shutil
import sys
import sysconfig
from pathlib import Path


def program_path() -> str:
    return shutil.which("agentpool", path=sysconfig.get_path("scripts")) or str(Path(sys.argv[0]).absolute())
