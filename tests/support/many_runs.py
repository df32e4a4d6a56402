"""Several jobs in one launch, which spares the tests torch's import. Each argument is a JSON command line."""

import json
import sys

from dtrain.cli.main import run

for words in sys.argv[1:]:
    run(json.loads(words))
