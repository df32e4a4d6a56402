"""--lora and --train-blocks: what trains, what is stored, and what other commands get."""

import copy
import os
import shutil
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytest
import safetensors.torch
import timm
import torch
import torchvision
from support.hub_models import save_timm, save_transformers
from support.runs import assert_same_run, free_port, run, saved, started, summary, tiny_flags, train

import dtrain
from dtrain.cli import main
from dtrain.errors import UserError
from dtrain.models.adapters import add_adapters, merge_adapters, merged_state
from dtrain.models.blocks import block_names
from dtrain.models.checkpointing import add_checkpointing
from dtrain.runs import checkpoint

SHORT = {"model": "published", "max_samples": 48, "epochs": 2, "optimizer": "adamw", "lr": 0.01, "workers": 0}
TINY_NETS = {
    "test_vit": {"depth": 2, "img_size": 32},
    "test_resnet": {},
    "test_convnext": {},
    "beit_base_patch16_224": {"depth": 2, "img_size": 32, "embed_dim": 24},
}


class Crash(Exception):
    pass


def crash_at_step_three(report):
    if report.step == 3:
        raise Crash


def frozen_file(folder="run"):
    (path,) = Path(folder, "checkpoints").glob("frozen-*")
    return path


def changed(before, after):
    return {name for name, value in after.items() if not torch.equal(value, before[name])}


@pytest.mark.parametrize(
    ("build", "count", "last"),
    [
        (lambda: timm.create_model("vit_small_patch14_dinov2"), 12, "blocks.11"),
        (lambda: timm.create_model("swin_tiny_patch4_window7_224"), 2 + 2 + 6 + 2, "layers.3.blocks.1"),
        (lambda: timm.create_model("convnext_tiny"), 3 + 3 + 9 + 3, "stages.3.blocks.2"),
        (lambda: timm.create_model("efficientnet_b0"), 16, "blocks.6"),
        (lambda: torchvision.models.resnet50(), 3 + 4 + 6 + 3, "layer4.2"),
    ],
)
def test_the_blocks_are_those_that_the_papers_count(build, count, last):
    with torch.device("meta"):
        blocks = list(block_names(build()))
    assert (len(blocks), blocks[-1]) == (count, last)


@pytest.mark.parametrize("name", TINY_NETS)
def test_every_adapter_is_used_and_merging_keeps_the_outputs(name):
    torch.manual_seed(0)
    model = timm.create_model(name, num_classes=3, **TINY_NETS[name]).double().eval()
    for parameter in model.parameters():  # some branches start at zero
        parameter.data += 0.1 * torch.randn_like(parameter)
    plain, images = copy.deepcopy(model), torch.randn(2, 3, 32, 32).double()
    add_adapters(model, list(block_names(model)), rank=3)
    torch.testing.assert_close(model(images), plain(images))

    adapters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    for parameter in adapters:
        parameter.data.normal_(std=0.1)
    adapted = model(images)
    assert all(gradient.any() for gradient in torch.autograd.grad(adapted.sum(), adapters))
    assert not torch.allclose(adapted, plain(images), atol=1e-3)

    plain.load_state_dict(merged_state(model.state_dict()))
    merge_adapters(model)
    torch.testing.assert_close(plain(images), adapted)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_gradient_checkpointing_recomputes_whole_blocks_with_their_adapters():
    model = timm.create_model("test_vit", **TINY_NETS["test_vit"])
    add_adapters(model, ["blocks.0", "blocks.1"], rank=2)
    add_checkpointing(model)
    assert [name for name, layer in model.blocks.named_modules() if "forward" in vars(layer)] == ["0", "1"]


def test_a_lora_run_stores_only_what_trains_and_every_command_gets_the_merged_weights(monkeypatch):
    published = save_timm("published").state_dict()
    result = train(**SHORT, lora=2, ema=0.5)
    shutil.rmtree("published")
    monkeypatch.setitem(sys.modules, "peft", None)

    stored = saved()
    assert {name.partition(".lora_")[0] for name in stored["model"] if name.startswith("blocks.1")} == {
        f"blocks.1.{layer}" for layer in ("attn.qkv", "attn.proj", "mlp.fc1", "mlp.fc2")
    }
    assert all("lora_" in name or name.startswith("head.") for name in [*stored["model"], *stored["ema"]])
    assert {group["lr_scale"] for group in stored["optimizer"]["param_groups"]} == {1, 0.5}

    assert main.run(["export", "run", "--out", "merged.safetensors"]) == 0
    merged = safetensors.torch.load_file("merged.safetensors")
    torch.testing.assert_close(merged, result.model.state_dict())
    assert merged.keys() == published.keys()
    for name in changed(published, merged) - {"head.weight", "head.bias"}:
        assert torch.linalg.matrix_rank(merged[name] - published[name], atol=1e-5) == 2
    assert len(changed(published, merged)) == 2 * 4 + 2

    child = train(**SHORT | {"model": None, "lr": 1e-12, "out": "child"}, pretrained="run", teacher="run")
    assert child.best["loss"] == pytest.approx(result.best["loss"], rel=1e-4)
    with pytest.raises(UserError, match="--lora needs the peft package"):
        train(**SHORT | {"model": None, "out": "other"}, pretrained="run", lora=2)


@pytest.mark.parametrize("lora", [None, 2])
def test_only_the_last_blocks_of_a_transformers_model_change_and_only_their_batch_norm(lora):
    published = save_transformers("resnet", "published").state_dict()
    model = train(**SHORT, train_blocks=1, lora=lora).model.transformers_model
    trained = {name: value for name, value in model.state_dict().items() if not name.startswith("classifier")}

    last_block = {name for name in trained if name.startswith("resnet.encoder.stages.1.layers.1.")}
    convolutions = {name for name in last_block if "convolution" in name}
    assert changed(published, trained) == (convolutions if lora else last_block)


def test_a_model_from_python_continues_and_comes_back_plain(photos):
    def call(model, out, callbacks=()):
        settings = SHORT | {
            "data": str(photos),
            "image_size": 32,
            "lora": 2,
            "log_every": 1,
            "checkpoint_every": 1,
            "out": out,
        }
        return train({"model": model, "callbacks": callbacks}, **settings)

    whole = call(save_timm("published"), "whole")
    model = save_timm("published")
    names = list(model.state_dict())
    with pytest.raises(Crash):
        call(model, "run", crash_at_step_three)
    assert list(model.state_dict()) == names and all(parameter.requires_grad for parameter in model.parameters())

    assert call(model, "run").steps_now == 2
    assert call(model, "run").steps_now == 0
    torch.testing.assert_close(model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)


def test_the_frozen_weights_go_with_a_run_and_a_checkpoint_without_them_says_so():
    save_timm("published")
    train(**SHORT, train_blocks=1)
    branch = train(**SHORT | {"epochs": 3, "out": "branch"}, train_blocks=1, resume_from="run")
    assert branch.steps_now == 2 and frozen_file("branch").name == frozen_file().name

    train(**SHORT, lora=1, fresh=True)
    assert frozen_file().name != frozen_file("run.old-1").name
    shutil.copy("run/checkpoints/last.pt", "run.old-1/checkpoints/copy.pt")
    with pytest.raises(UserError, match=f"{frozen_file().name}, which is missing"):
        dtrain.load_model("run.old-1/checkpoints/copy.pt")

    data = bytearray(frozen_file().read_bytes())
    data[len(data) // 2] ^= 1
    frozen_file().write_bytes(data)
    with pytest.raises(UserError, match="which is damaged"):
        train(**SHORT, lora=1)
    assert saved()["step"] == 4  # the checkpoint itself is whole, and is not set aside


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train_blocks": 3}, "has 2 blocks"),
        ({"lora": 2, "freeze_backbone": True}, "one of the two"),
        ({"lora": 2, "model": "resnet9"}, "--lora would freeze random weights"),
    ],
)
def test_what_cannot_be_meant_is_refused(settings, message):
    save_timm("published")
    with pytest.raises(UserError, match=message):
        train(**SHORT | settings)


@pytest.mark.processes
def test_three_ranks_with_adapters_end_bit_identical_after_a_kill():
    save_timm("published")
    Path("kill.py").write_text(
        "import os\n"
        "def once(report):\n"
        "    if report.step == 5 and os.path.exists('armed'):\n"
        "        os.remove('armed'); os.kill(os.getpid(), 9)\n"
    )
    settings = SHORT | {"epochs": 4, "lora": 2, "ema": 0.5, "log_every": 1, "callback": "kill.py:once"}
    settings["model"] = str(Path("published").absolute())
    libraries = ["timm", "peft"]
    run(3, *tiny_flags(**settings, out="whole"), imports=libraries)
    Path("armed").touch()
    run(3, *tiny_flags(**settings), imports=libraries, ok=False)
    assert saved()["step"] in (2, 4) and summary()["status"] != "finished"
    shutil.rmtree("published")
    run(3, *tiny_flags(**settings), imports=libraries)

    assert_same_run("run", "whole")
    ours, theirs = (checkpoint.read(Path(folder, "checkpoints/last.pt")) for folder in ("run", "whole"))
    torch.testing.assert_close(ours["ema"], theirs["ema"], rtol=0, atol=0)


@pytest.mark.processes
def test_a_node_with_an_empty_disk_gets_the_frozen_weights_too():
    save_timm("published")
    settings = SHORT | {"model": str(Path("published").absolute()), "train_blocks": 1, "log_every": 1}
    with pytest.raises(Crash):
        train({"callbacks": crash_at_step_three}, **settings, out="b/run")
    Path("a").mkdir()
    shared = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    with ExitStack() as processes:
        agents = []
        for number, host in enumerate("ab"):
            options = {"agent": [*shared, f"--node-rank={number}"], "set_up": partial(os.chdir, host)}
            agents.append(processes.enter_context(started(1, *tiny_flags(**settings), **options)))
        assert [agent.wait() for agent in agents] == [0, 0]
    assert [start["step"] for start in summary("a/run")["starts"]] == [0, 2]
    torch.testing.assert_close(*(dtrain.load_model(f"{host}/run").model.state_dict() for host in "ab"), rtol=0, atol=0)
