"""Random sequences of what a researcher does, against a small model of what should happen."""

import os
import random
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pytest
from support.memory import SETTINGS, add_image, numbers_in_table, numbers_seen, write_images

import dtrain
from dtrain.cli import main
from dtrain.errors import UserError


@dataclass(eq=False)
class Expected:
    """What the model knows of one stored run."""

    experiment: tuple  # everything but the length and the parent's step
    epochs: int
    parent_step: int | None
    folder: Path
    held_out: set
    step: int = 0
    finished: bool = False


class Lab:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.data = "data-0"
        write_images(self.data, range(1, 21))
        self.settings = {"lr": 0.1, "seed": 0, "epochs": 1}
        self.parent = None  # (setting, Expected)
        self.runs = []

    def images(self):
        return tuple(sorted(str(path.relative_to(self.data)) for path in Path(self.data).glob("*/*.png")))

    def experiment(self):
        return self.images(), self.settings["lr"], self.settings["seed"], self.parent

    def call_train(self, **settings):
        if self.parent:
            setting, parent = self.parent
            settings[setting] = f"{parent.folder}/checkpoints/last.pt"
        return dtrain.train(dtrain.Config(**SETTINGS | self.settings, data=self.data, val_fraction=0.2, **settings))

    def run_to_continue(self):
        """The same experiment from the same weights; or else an unfinished one whose parent has moved on."""
        same = [
            run for run in self.runs if (run.experiment, run.epochs) == (self.experiment(), self.settings["epochs"])
        ]
        parent_step = self.parent[1].step if self.parent else None
        exact = [run for run in same if run.parent_step == parent_step]
        return next(iter(exact or [run for run in same if not run.finished]), None)

    def may_be_refused(self):
        """A new child with another split than its parent's may have too little left to score, or too few steps."""
        if not self.parent:
            return False
        setting, parent = self.parent
        images, _, seed, grandparent = parent.experiment
        total_steps = self.settings["epochs"] * ((len(self.images()) - round(0.2 * len(self.images()))) // 4)
        is_too_short = setting == "resume_from" and parent.step >= total_steps
        has_another_split = (images, seed) != (self.images(), self.settings["seed"])
        return has_another_split or is_too_short or bool(grandparent)

    def train(self, **settings):
        expected = self.run_to_continue()
        try:
            result = self.call_train(**settings)
        except UserError:
            if expected is None and self.may_be_refused():
                return None
            raise
        if expected is None:
            assert result.out not in [run.folder for run in self.runs], "another experiment's result was returned"
            parent_step = self.parent[1].step if self.parent else None
            main.run(["eval", str(result.out), "--out", "scores"])
            held_out = numbers_in_table("scores/predictions.csv")
            expected = Expected(self.experiment(), self.settings["epochs"], parent_step, result.out, held_out)
            expected.step = parent_step if self.parent and self.parent[0] == "resume_from" else 0
            self.runs.append(expected)
        self.check(result, expected)
        return expected

    def check(self, result, expected):
        assert result.out == expected.folder
        assert result.step - result.steps_now == expected.step, "the run lost its place"
        assert not expected.held_out & numbers_seen(result.out), "its validation set was trained on"
        expected.step, expected.finished = result.step, result.status == "finished"

    def stop(self):
        return self.train(time_budget=0.001)

    def extend(self):
        expected = self.run_to_continue()
        self.settings["epochs"] += 1
        if expected and not self.run_to_continue():
            expected.epochs += 1
            self.check(self.call_train(out=str(expected.folder)), expected)
        return expected

    def branch(self):
        self.parent = None
        if self.runs and self.random.random() < 0.7:
            parent = self.random.choice(self.runs)
            self.parent = self.random.choice(["pretrained", "resume_from"]), parent
            self.settings |= {"epochs": parent.epochs + 1}

    def return_to_a_run(self):
        if self.runs:
            run = self.random.choice(self.runs)
            _, lr, seed, self.parent = run.experiment
            self.settings = {"lr": lr, "seed": seed, "epochs": run.epochs}

    def move_data(self):
        os.rename(self.data, self.data + "+")
        self.data += "+"

    def change_data(self):
        """Add an image, or give one the other label; the second time, undo that."""
        root = Path(self.data)
        if self.random.random() < 0.5:
            old, new = ("ant", "bee") if (root / "ant/1.png").exists() else ("bee", "ant")
            (root / old / "1.png").rename(root / new / "1.png")
        elif (root / "ant/99.png").exists():
            (root / "ant/99.png").unlink()
        else:
            add_image(root / "ant", 99)

    def change_a_flag(self):
        self.settings |= self.random.choice([{"lr": 0.1}, {"lr": 0.05}, {"seed": 0}, {"seed": 1}])

    def evaluate(self):
        if not self.runs:
            return
        run = self.random.choice(self.runs)
        words = ["eval", str(run.folder), "--out", "scores", "--data", self.data]
        words += self.random.choice([[], ["--split", "val"]])
        if run.experiment[0] == self.images():
            main.run(words)
            assert numbers_in_table("scores/predictions.csv") == run.held_out
            return
        with suppress(UserError):
            main.run(words)
            assert not numbers_in_table("scores/predictions.csv") & numbers_seen(run.folder)


def stored_files():
    return {path: path.read_bytes() for path in Path("runs").rglob("*") if path.is_file()}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_no_sequence_scores_a_trained_on_sample_returns_a_stale_result_or_loses_a_file(seed):
    lab = Lab(seed)
    weights = {lab.train: 3, lab.stop: 4, lab.evaluate: 2, lab.branch: 2, lab.return_to_a_run: 2, lab.extend: 1}
    weights |= {lab.move_data: 1, lab.change_data: 1, lab.change_a_flag: 1}
    for action in lab.random.choices(list(weights), list(weights.values()), k=40):
        print("NEXT:", action.__name__, lab.settings)
        before = stored_files()
        trained = action()
        after = stored_files()
        for path, content in before.items():
            if not trained or not path.is_relative_to(trained.folder):
                assert after.get(path) == content, f"{path} belongs to another run, and was changed"
            elif not path.name.startswith("step-"):  # those rotate
                assert path in after
    assert len(lab.runs) > 1
