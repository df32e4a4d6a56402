"""The settings of `dtrain compare`."""

from dataclasses import dataclass
from typing import Literal

from dtrain.config.values import setting
from dtrain.errors import UserError


@dataclass(frozen=True, kw_only=True)
class CompareConfig:
    """Comparing"""  # the heading of these flags in --help

    metric: tuple[str, ...] = setting(
        (), "the scores to show; the first sorts the rows (all, sorted by the runs' --best-by)", metavar="KEY"
    )
    best_mode: Literal["max", "min"] | None = setting(
        None, "whether a higher or a lower score comes first, for a score of your own"
    )
    split: Literal["val", "test"] = setting("val", "whose scores to compare, with each run's best weights")
    each_run: bool = setting(False, "give each run a row, in place of the mean over seeds and folds")
    paired: bool | None = setting(
        None, "give each row's difference from the first, with its 95% interval (on, if there are just two runs)"
    )
    out_of_fold: bool = setting(False, "join the folds' predictions, score them, and list the likely wrong labels")
    out: str | None = setting(None, "the folder for the files of --out-of-fold (DIR/compare)", metavar="DIR")
    csv: bool = setting(False, "print the table as CSV")
    json: bool = setting(False, "print everything as one JSON object")

    def __post_init__(self) -> None:
        if self.csv and self.json:
            raise UserError("Give either --csv or --json, not both.")
        if self.out_of_fold and self.split != "val":
            raise UserError("--out-of-fold joins the validation sets. Leave out --split.")
        if self.out_of_fold and self.each_run:
            raise UserError("--out-of-fold joins the runs that --each-run keeps apart. Give only one.")
        if self.out and not self.out_of_fold:
            raise UserError("--out is for the files of --out-of-fold. To save the table, add `--csv > FILE`.")
