import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.runs import run, summary, tiny_flags
from torch.distributed.run import get_args_parser

from dtrain.cli import main
from dtrain.cli.commands import COMMANDS
from dtrain.cli.flags import Parser
from dtrain.config import SECTIONS, Config
from dtrain.errors import UserError


def shown_flags(capsys, *words):
    with pytest.raises(SystemExit):
        main.run(words)
    return re.findall(r"(?m)(?:^  |, )(--[a-z-]+)", capsys.readouterr().out)


def test_help_is_short_and_help_all_is_whole(capsys):
    assert 20 <= len(shown_flags(capsys, "--help")) <= 30
    assert {"--lane-window", "--no-flip", "--batch-size"} <= set(shown_flags(capsys, "train", "--help-all"))


@pytest.mark.processes
def test_help_imports_no_torch():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "dtrain", "--help"], capture_output=True, text=True
    )
    assert "--batch-size" in done.stdout
    assert "dtrain.cli" in done.stderr and "torch" not in done.stderr


@pytest.mark.processes
def test_a_plain_run_imports_nothing_of_the_cluster_of_another_command_or_of_a_service():
    program = "import sys, dtrain.cli.main as cli\ncli.run(sys.argv[1:])\nprint(*sys.modules)"
    words = tiny_flags(model="timm/test_vit", image_size=32, steps=1, max_samples=24)
    imported = run(0, program, *words, target=["-c"], new_interpreters=True).stdout.splitlines()[-1].split()
    assert "dtrain.commands.train" in imported
    assert {"wandb", "boto3", "scipy", "matplotlib", "torchmetrics", "transformers"}.isdisjoint(imported)
    others = r"dtrain\.(cluster|commands\.(evaluate|predict|export|pack|compare|doctor))"
    assert [name for name in imported if re.match(others, name)] == []


@pytest.mark.parametrize("name", [name for name in COMMANDS if name != "submit"])  # which is its own launcher
def test_torchrun_lets_every_flag_through(name, capsys):
    flags = shown_flags(capsys, name, "--help-all")
    assert get_args_parser().parse_args(["-m", "dtrain", name, *flags]).training_script_args == [name, *flags]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--epoch", "3"], "Did you mean --epochs"),
        (["--lr"], "--lr: expected one argument"),
        (["--freeze"], r"Did you mean --freeze-backbone\?"),
        (["--dataset", "d"], r"Did you mean --data\?"),
        (["--num-workers", "2"], r"Did you mean --workers\?"),
        (["--verbose"], "unknown flag --verbose. See "),
        (["trian"], "Did you mean train"),
        (["photos"], "run `dtrain --data photos`"),
        (["train", "."], r"give --data \.\."),
        (["--model", "resnet-18"], "Did you mean resnet18"),
        (["--model", "timm/resnet_18"], "Did you mean timm/resnet18"),
        (["--model", "timm/resnet18.a1", "--no-pretrained"], "It has: resnet18.a1_in1k"),
        (["--optimizer", "adam"], "Did you mean adamw"),
        (["--data", "cifar-10"], "Did you mean cifar10"),
        (["eval"], "Name a run's folder"),
    ],
)
def test_a_slip_gets_the_nearest_word(words, message):
    with pytest.raises(UserError, match=message):
        main.run(words)


def test_a_folder_is_the_data_even_if_its_name_is_close_to_a_command():
    Path("exports").mkdir()
    with pytest.raises(UserError, match="run `dtrain --data exports`"):
        main.run(["exports"])


@pytest.mark.parametrize(("switch", "probe"), [("--probe", True), ("--no-probe", False)])
def test_auto_is_a_value_of_the_flags_that_can_choose(switch, probe):
    parser = Parser("train", "", show_all=False)
    parser.add_settings(SECTIONS)
    config = Config(**parser.read(["--val-fraction", "auto", "--micro-batch-size", "auto", switch]))
    assert (config.val_fraction, config.micro_batch_size, config.probe) == ("auto", "auto", probe)


def test_flags_take_the_forms_that_people_type(capsys):
    assert main.run([*tiny_flags(), "--steps=2", "--image_size", "24x32", "--mean", "0.5,0.4,0.3", "--topk", "3"]) == 0
    assert summary()["val"].keys() == {"count", "loss", "top1", "top3", "top5"}
    said = capsys.readouterr().out
    assert re.search(r"loss [\d.]+ \([\d.]+\) .* images/s", said)
    assert said.count("Next: dtrain predict run --data ") == 1


@pytest.mark.processes
def test_a_mistake_on_every_rank_is_printed_once_without_a_traceback():
    for words in (["--epohcs", "3"], ["--data", "nowhere"]):
        said = run(2, *words, ok=False).stderr
        assert said.count("dtrain: error:") == 1
        assert "src/dtrain" not in said
