from dtrain.runs.run_files import SummaryFile  # noqa: F401
