"""Whole runs on fake `cuda` tensors: each tensor is on the right device, and the host waits only to report."""

import json
from collections import Counter
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support.fake_cuda import GPU, FakeCuda
from support.images import picture, write_folder
from support.runs import TINY, cue, curve, saved, train

import dtrain
from dtrain.config.recipes import read_recipe, recipe_names
from dtrain.data.loading.prefetch import Prefetcher
from dtrain.engine.trainer import Trainer
from dtrain.optim import optimizers

# Three steps, after the last of which comes the only report.
SHORT = {"steps": 3, "log_every": 100, "warmup_steps": 1, "device": "cuda", "threads": 1, "workers": 1, "out": "run"}
# The recipes' models, with the same kinds of layers but fewer weights.
SMALLER = {
    "airbench": {"widths": [8, 8, 8]},
    "resnet9": {"width": 8},
    "resnet50": {"width_per_group": 2},
    "timm/resnet50": {"layers": [1, 1, 1, 1], "channels": [8, 8, 8, 8]},
    "timm/resnet18": {"channels": [8, 8, 8, 8]},
    "timm/vit_small_patch14_dinov2.lvd142m": {"depth": 1, "embed_dim": 24, "patch_size": 16},
    "timm/deit_small_patch16_224": {"depth": 2, "embed_dim": 48},
}


def waits_between_reports(settings, status="finished", **parts):
    """Train on the fake GPU. Return the waits from the start of the first step to the start of the last.

    That covers whole turns of the loop: stepping, counting, deciding not to validate, report or save, and fetching.
    """
    waits_before_each_step = []
    real_step = Trainer.step

    def step(trainer, batch, *args, **kwargs):
        assert batch.images.device == GPU
        waits_before_each_step.append(len(gpu.waits))
        return real_step(trainer, batch, *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch, FakeCuda().installed() as gpu:
        patch.setattr(Trainer, "step", step)
        result = dtrain.train(dtrain.Config(**settings), **parts)
    assert result.status == status
    assert len(waits_before_each_step) >= 2
    return gpu.waits[waits_before_each_step[0] : waits_before_each_step[-1]]


def tiny(**settings):
    return TINY | SHORT | {"max_samples": 48, "batch_size": 8} | settings


@pytest.fixture(scope="module")
def small_images(tmp_path_factory):
    root = tmp_path_factory.mktemp("small")
    write_folder(root / "train", per_class=8, size=(32, 32))
    write_folder(root / "val", per_class=2, size=(32, 32), seed=1)
    return root


@pytest.mark.slow
@pytest.mark.parametrize("recipe", recipe_names())
def test_a_recipe_loads_steps_validates_and_saves_without_waiting(recipe, photos, small_images):
    own = read_recipe(recipe)
    settings = SHORT | {"recipe": recipe, "batch_size": 4, "lr": 1e-3, "max_samples": 15, "keep_last": 1}
    settings["model_args"] = own.get("model_args", {}) | SMALLER.get(own["model"], {})
    if own["model"] in ("resnet9", "airbench"):  # a data set of small images, which is kept on the device
        settings |= {"data": small_images}
    else:
        settings |= {"data": photos, "image_size": 48, "eval_image_size": 48, "pretrained": False}
        settings |= {"freeze_backbone": False, "val_every": None}  # the weights are random, and 3 steps are few
    if "start_image_size" in own:
        settings |= {"start_image_size": min(32, own["start_image_size"]), "resize_span": (0.3, 0.3)}
    if "ema" in own:
        settings |= {"ema_every": 1}

    assert waits_between_reports(settings) == []
    assert saved()["step"] == 3
    assert saved()["progress"]["val"]["count"] > 0


OPTIONS = {
    "fp16's loss scale and clipping": {"precision": "fp16", "clip_grad": 1.0},
    "micro-batches and class weights": {"micro_batch_size": 3, "balance_loss": True},
    "worker processes": {"workers": 2, "worker_type": "processes", "augment": "resized-crop", "batch_size": 12},
    "more metrics": {"metric": ["f1", "auroc", "ece"]},
    "synchronized norms": {"sync_bn": True},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_an_option_adds_no_wait(name):
    assert waits_between_reports(tiny(**OPTIONS[name])) == []


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", optimizers.NAMES)
def test_an_optimizer_does_not_wait_to_skip_a_step_nor_after_a_resume(optimizer, monkeypatch):
    settings = tiny(optimizer=optimizer, ema=0.9, steps=5)
    cue(monkeypatch, [1, 0, "SIGUSR1"], [2, 0, "nan"])
    assert waits_between_reports(settings, status="interrupted") == []
    assert waits_between_reports(settings) == []
    assert saved()["progress"]["skips"][0] == 1


def test_a_teacher_adds_no_wait():
    train(steps=1, max_samples=48, image_size=24, out="teacher")
    assert waits_between_reports(tiny(teacher="teacher")) == []


def test_regression_adds_no_wait():
    samples = [(picture(number, 32, 32), number / 7) for number in range(57)]
    assert waits_between_reports(tiny(mixup=0.2), data=(samples[:48], samples[48:])) == []


def test_validation_waits_no_more_often_for_more_batches():
    def count_waits(eval_batch_size):
        with FakeCuda().installed() as gpu:
            dtrain.train(dtrain.Config(**tiny(eval_batch_size=eval_batch_size, out=f"run-{eval_batch_size}")))
        return Counter(gpu.waits)

    assert count_waits(8) == count_waits(48)


def test_the_cuda_paths_give_the_weights_of_the_cpus():
    settings = {
        "steps": 4,
        "max_samples": 96,
        "augment": "padded-crop",
        "mixup": 0.2,
        "cutmix": 1.0,
        "cutout": 4,
        "ema": 0.9,
    }
    train(out="cpu", **settings)
    with FakeCuda().installed():
        train(device="cuda", **settings)
    torch.testing.assert_close(saved()["model"], saved("cpu")["model"])


def test_deterministic_allows_only_plain_attention_until_the_run_returns():
    def allowed_kernels():
        kernels = ("math", "flash", "mem_efficient", "cudnn")
        return [name for name in kernels if getattr(torch.backends.cuda, f"{name}_sdp_enabled")()]

    during = []
    waits_between_reports(tiny(deterministic=True), callbacks=[lambda report: during.append(allowed_kernels())])
    assert during == [["math"]]
    assert allowed_kernels() == ["math", "flash", "mem_efficient", "cudnn"]
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize(("precision", "in_products"), [("fp32", False), ("fp32", True), ("bf16", False)])
def test_fp32_uses_no_tf32_until_the_run_returns(precision, in_products, request):
    def uses_tf32():
        return torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32

    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", False))
    torch.backends.cuda.matmul.allow_tf32 = in_products  # as the caller may have
    before, during = (True, in_products), []
    waits_between_reports(tiny(precision=precision), callbacks=[lambda report: during.append(uses_tf32())])
    assert during == [(False, False) if precision == "fp32" else before]
    assert uses_tf32() == before


def test_the_gpus_peak_memory_reaches_tensorboard():
    waits_between_reports(tiny())
    report = json.loads(Path("run/metrics.jsonl").read_text().splitlines()[0])
    assert report["speed/gpu_memory_allocated_gb"] == 3  # what the stand-in claims
    assert report["speed/gpu_memory_reserved_gb"] == 5
    assert curve("run", "speed/gpu_memory_allocated_gb") == [3]


def with_extra(extra):
    """A train step that also logs `extra(loss, batch)`."""

    def train_step(model, batch):
        loss = F.cross_entropy(model(batch.images), batch.targets)
        return {"loss": loss, "extra": extra(loss.detach(), batch)}

    return train_step


def test_a_python_number_from_a_users_step_adds_no_wait():
    assert waits_between_reports(tiny(), train_step=with_extra(lambda loss, batch: batch.step / 2)) == []


PLANTED_WAITS = {
    "item": lambda loss, batch: loss.item(),
    "if": lambda loss, batch: loss if loss > 0 else -loss,
    "a copy to the host": lambda loss, batch: loss.cpu(),
    "a copy to the device": lambda loss, batch: torch.tensor(1.0, device=loss.device),
    "a mask": lambda loss, batch: batch.labels[batch.labels > 0].sum(),
    "a list of indices": lambda loss, batch: batch.labels[[0, 2]].sum(),
    "memory that is not pinned": lambda loss, batch: torch.ones(100_000).to(loss.device, non_blocking=True).sum(),
}


@pytest.mark.parametrize("name", PLANTED_WAITS)
def test_a_wait_that_is_planted_in_the_step_is_found_in_each_step(name):
    waits = waits_between_reports(tiny(), train_step=with_extra(PLANTED_WAITS[name]))
    assert len(waits) == 2
    assert all("test_on_fake_cuda.py" in wait for wait in waits)


def test_a_wait_that_is_planted_in_the_optimizers_step_is_found():
    waits = waits_between_reports(tiny(), optimizer=lambda groups, lr: torch.optim.SGD(groups, lr))
    assert [wait.partition(":")[0] for wait in waits] == ["__bool__ at skipping.py"] * 2


def test_a_host_tensor_that_is_planted_in_the_step_fails():
    with pytest.raises(RuntimeError, match="on the same device"):
        waits_between_reports(tiny(), train_step=with_extra(lambda loss, batch: (loss * torch.ones(3)).sum()))


def test_a_host_tensor_that_is_planted_in_the_prefetcher_fails(monkeypatch):
    real_get = Prefetcher.get

    def get(prefetcher, step):
        batch = real_get(prefetcher, step)
        return batch._replace(labels=batch.labels.cpu())

    monkeypatch.setattr(Prefetcher, "get", get)
    with pytest.raises(RuntimeError, match="on the same device"):
        waits_between_reports(tiny())
