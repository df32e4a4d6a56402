"""Coverage-guided fuzzing of one parser. It needs atheris, and is no part of the test suite.

python tests/fuzz.py tar|jpeg|index|manifest|classes|beton [SECONDS]
"""

import logging
import os
import sys
import tempfile
from pathlib import Path

import atheris
from support.parsers import PARSERS, furnish

from dtrain.data.store import locations

if __name__ == "__main__":
    parse, seeds = PARSERS[sys.argv[1]]
    for name, module in list(sys.modules.items()):
        if name.startswith(("dtrain.data.index", "dtrain.data.transforms.jpeg", "dtrain.config.text_files")):
            owners = [module, *(item for item in vars(module).values() if isinstance(item, type))]
            for function in (item for owner in owners for item in vars(owner).values()):
                if getattr(function, "__module__", None) == name and hasattr(function, "__code__"):
                    atheris.instrument_func(function)
    findings = f"-artifact_prefix={Path.cwd()}/{sys.argv[1]}-"
    os.chdir(tempfile.mkdtemp())
    furnish()
    locations.MAX_SHARDS = 2000  # a million instrumented names would pass for a hang
    os.mkdir("corpus")
    for number, seed in enumerate(seeds):
        Path(f"corpus/{number}").write_bytes(seed)
    logging.disable()
    limits = [f"-max_total_time={[*sys.argv, 600][2]}", "-timeout=20", "-rss_limit_mb=2048", "-print_final_stats=1"]
    atheris.Setup([sys.argv[0], "corpus", findings, *limits], parse)
    atheris.Fuzz()
