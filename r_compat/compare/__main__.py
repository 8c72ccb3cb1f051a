"""``python -m r_compat.compare``."""

import os
import subprocess
import sys

from r_compat.compare.race import ONE_THREAD
from r_compat.compare.running import main

if __name__ == "__main__":
    if not ONE_THREAD.items() <= os.environ.items():  # NumPy has already chosen its threads
        sys.exit(subprocess.call([sys.executable, *sys.orig_argv[1:]], env=os.environ | ONE_THREAD))
    main()
