"""Stands for the user's reward file, so that the workers of a process pool that the reward starts can import it.

Importing this module runs the file that `loading` has named in the environment, which then takes this module's place.
"""

import os
from pathlib import Path

from trimtab.rewards.loading import FILE_VARIABLE, import_file

if FILE_VARIABLE in os.environ:
    import_file(Path(os.environ[FILE_VARIABLE]))
