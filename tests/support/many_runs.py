"""A script that runs several dtrain commands in one launch, so that each rank imports torch only once.

Each argument is one command line, as a JSON list of words.
"""

import json
import sys

from dtrain.cli.main import run

for command_line in sys.argv[1:]:
    run(json.loads(command_line))
