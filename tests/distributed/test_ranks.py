"""Real torchrun processes and real signals."""

import json
import runpy
import signal
import subprocess
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest
import torch
from support import nets, runs
from support.runs import (
    NETS,
    assert_same_run,
    command,
    consumed,
    cue,
    run,
    saved,
    started,
    summary,
    tiny_flags,
    train,
    wait_until,
)
from torch import nn

import dtrain
from dtrain.cli import main
from dtrain.distributed.launch import gpu_index
from dtrain.distributed.slurm_store import first_host
from dtrain.distributed.world import Place, place_from
from dtrain.errors import UserError
from dtrain.runtime.seeding import key, seed_global_rng

EVERYTHING = {
    "policy": "trivialaugment", "color_jitter": 0.2, "rotate": 5, "translate": 0.1, "cutout": 4, "random_erase": 0.3,
    "mixup": 0.4, "cutmix": 1, "repeats": 2, "balance_classes": True, "balance_loss": True, "loss": "bce",
    "optimizer": "lamb", "decay_norms": False, "layer_decay": 0.9, "ema": 0.9, "clip_grad": 1, "label_smoothing": 0.1,
    "start_image_size": 16, "eval_image_size": 40, "warmup_steps": 2, "lr_batch_size": 12, "micro_batch_size": 4,
    "model": "resnet9", "model_args": "width=4", "drop_path": 0.3, "max_samples": 96, "epochs": 4,
}  # fmt: skip
shares_unbroken = pytest.mark.xdist_group("unbroken")


def run_many(ranks, *lines, **options):
    return run(ranks, *map(json.dumps, lines), target=[NETS.with_name("many_runs.py")], **options)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """Runs on 3 ranks, where the order of a sum shows."""
    folder = tmp_path_factory.mktemp("unbroken")
    everything = tiny_flags(out=folder / "everything", teacher=folder / "tiny", **EVERYTHING)
    run_many(3, tiny_flags(out=folder / "tiny"), everything)
    return folder


@pytest.mark.processes
@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_twenty_steps_match_a_plain_pytorch_loop(ranks):
    seed_global_rng(key("initial weights", 0))
    model = nets.plain(10)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=1e-4)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)
    loader, losses = dtrain.Loader("shapes", 19, augment="padded-crop", max_samples=192, device="cpu"), []
    for images, labels in [*loader, *loader]:
        optimizer.zero_grad()
        losses.append(nn.functional.cross_entropy(model(images), labels, label_smoothing=0.1))
        losses[-1].backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.2)
        optimizer.step()
        schedule.step()
    settings = {
        "model": f"{NETS}:plain",
        "batch_size": 19,
        "steps": 20,
        "label_smoothing": 0.1,
        "clip_grad": 0.2,
        "log_every": 1,
    }
    squeezed = tiny_flags(out="squeezed", compress_gradients=True, **settings)
    run_many(
        ranks, tiny_flags(out="whole", **settings), tiny_flags(out="pieces", micro_batch_size=3, **settings), squeezed
    )
    for folder in ("whole", "pieces"):
        torch.testing.assert_close(saved(folder)["model"], model.state_dict(), atol=2e-6, rtol=1e-4)
        assert [line["train/loss"] for line in runs.metrics(folder)] == pytest.approx(
            [loss.item() for loss in losses], abs=1e-5
        )
        assert summary(folder)["val"]["count"] == 192
    torch.testing.assert_close(saved("squeezed")["model"], model.state_dict(), atol=2e-3, rtol=0)


@pytest.mark.processes
@shares_unbroken
def test_three_ranks_killed_mid_epoch_end_bit_identical(unbroken, monkeypatch):
    cue(monkeypatch, [13, 1, "kill the agent and its ranks"])
    run(3, *tiny_flags(checkpoint_every=5), ok=False)
    assert saved()["step"] <= 10 < summary()["step"]
    assert "died" in run(0, "status", "run").stdout
    run(3, *tiny_flags(checkpoint_every=5))
    assert_same_run("run", unbroken / "tiny")


@pytest.mark.processes
@shares_unbroken
def test_a_killed_run_with_a_teacher_and_every_other_ingredient_ends_bit_identical(unbroken):
    words = tiny_flags(checkpoint_every=3, workers=1, worker_type="processes", teacher=unbroken / "tiny", **EVERYTHING)
    Path("pause.py").write_text(
        "import os, time\n"
        "def at_six(report):\n"
        "    while report.step == 6 and not os.path.exists('killed'):\n"
        "        open('paused', 'w').close(); time.sleep(0.05)\n"
    )
    with started(3, *words, "--callback", "pause.py:at_six") as agent:
        wait_until(Path("paused").exists)
        family = agent.children(recursive=True)
        agent.children()[1].kill()
        Path("killed").touch()
        assert agent.wait() != 0
        wait_until(lambda: not any(p.is_running() and p.status() != "zombie" for p in family))
    assert summary()["status"] != "finished" and len(family) == 6
    run(3, *words)
    assert_same_run("run", unbroken / "everything")


@pytest.mark.processes
@shares_unbroken
def test_torchrun_restarts_pick_up_and_do_not_start_fresh_again(unbroken, monkeypatch):
    cue(monkeypatch, [18, 2, "SIGKILL"])
    run(3, *tiny_flags(fresh=True), agent=["--max-restarts=1"])
    assert [start["step"] for start in summary()["starts"]] in ([0, 16], [0, 8])
    assert_same_run("run", unbroken / "tiny")


@pytest.mark.processes
@shares_unbroken
def test_a_signal_to_one_rank_stops_all_in_a_step_or_a_validation(unbroken, monkeypatch):
    cue(monkeypatch, [2, 1, "SIGUSR2"], ["eval", 2, "SIGTERM"])
    said = run_many(3, *[tiny_flags()] * 3).stdout
    assert "by SIGUSR2 at step 3" in said and "by SIGTERM at step 8" in said
    assert_same_run("run", unbroken / "tiny")


@pytest.mark.processes
def test_four_then_three_then_one_rank_consume_an_unbroken_runs_batches(photos, monkeypatch):
    main.run(["pack", str(photos), "shards", "--shard-samples", "7"])
    common = {"batch_size": 10, "image_size": 16, "lanes": 3, "mixup": 0.5, "workers": 1, "worker_type": "processes"}
    lines, expected, seen = [], {}, {"folder": {}, "shards": {}}
    for name, data in zip(seen, (photos, "shards"), strict=True):
        Path(f"seen-{name}").mkdir()
        settings = common | {"data": data, "model_args": f"record=seen-{name}"}
        lines.append(tiny_flags(out=f"run-{name}", **settings))
        train(out=f"unbroken-{name}", **settings)
        expected[name] = consumed(f"seen-{name}")
    for ranks, last in ((4, 2), (3, 8), (1, 99)):
        cue(monkeypatch, [last, 0, "SIGTERM"], [last + 1, 0, "SIGTERM"])  # one for each run
        said = run_many(ranks, *lines).stdout
        assert said.count("Interrupted by") == 2 * (ranks != 1)
        assert said.count("will not be bit-identical") == 2 * (ranks != 4)
        for name, before in seen.items():
            now = consumed(f"seen-{name}")
            assert not before.keys() & now.keys()
            before |= now
    assert seen == expected and len(seen["folder"]) == len(seen["shards"]) == 12

    # `replay` gives what was consumed, here at a step that 3 ranks shared.
    main.run(["replay", "run-shards", "--step", "6"])
    batch = torch.load("run-shards/replay/6/batch.pt", weights_only=True)
    loader = dtrain.Loader("shards", recipe="run-shards/config.toml", batch_size=10, dtype=torch.uint8, device="cpu")
    floats = dtrain.Loader("shards", recipe="run-shards/config.toml", batch_size=10, device="cpu")
    for one in (loader, floats):
        one.load_state_dict(one.state_dict() | {"epoch": 1, "step": 1})
    assert [nets.fingerprint(image) for image in next(iter(floats))[0]] == seen["shards"][5]
    assert torch.equal(batch["images"], next(iter(loader))[0]) and torch.equal(batch["mix_weight"], floats.mix.weight)


@pytest.mark.processes
def test_a_non_finite_loss_on_one_rank_is_skipped_by_all(monkeypatch):
    cue(monkeypatch, [3, 1, "nan"])
    run(2, *tiny_flags(steps=5, keep_every=1))
    before, after = (saved(name=f"milestone-{step:08}.pt") for step in (3, 4))
    torch.testing.assert_close(after["model"], before["model"], rtol=0, atol=0)
    assert summary()["skipped_steps"] == 1


@pytest.mark.processes
def test_an_error_on_one_rank_ends_all_and_is_read_first(monkeypatch):
    cue(monkeypatch, [4, 1, "raise"])
    said = run(2, *tiny_flags(), ok=False, new_interpreters=True).stderr
    assert said.split("Traceback")[1].count("ZeroDivisionError: the cued failure") == 1 and "Connection" not in said
    assert (summary()["status"], summary()["error"]) == ("failed", "ZeroDivisionError: the cued failure")


@pytest.mark.processes
@pytest.mark.parametrize(("action", "shown"), [("hang", "time.sleep(600)"), ("SIGSTOP", "does not answer")])
def test_the_watchdog_names_the_rank_that_hangs(monkeypatch, action, shown):
    cue(monkeypatch, [4, 1, action])
    patient = "from support import hangs; hangs.be_patient_until_a_cue(); import dtrain.__main__"
    with started(2, *tiny_flags(hang_timeout=3), target=["-c", patient]) as agent:
        wait_until(lambda: shown in agent.stderr() and summary()["status"] == "failed")
        for rank in agent.children():
            with suppress(psutil.NoSuchProcess):
                if rank.status() == psutil.STATUS_STOPPED:
                    rank.kill()  # as torchrun would, half a minute later
        assert agent.wait() != 0
        said = agent.stderr()
    assert said.count("rank 1 made no progress") == 1


@pytest.mark.processes
def test_a_live_run_is_not_joined_and_a_second_ctrl_c_leaves_at_once(monkeypatch):
    cue(monkeypatch, [4, 0, "hang"])
    with started(0, *tiny_flags()) as process:
        wait_until(Path("cue-4-0").exists)
        with pytest.raises(UserError, match="Another run is still training"):
            train(fresh=True)
        process.send_signal(signal.SIGINT)
        wait_until(lambda: "Press Ctrl-C again" in process.stderr())
        time.sleep(0.5)
        assert process.poll() is None
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
    assert train().status == "finished"


@pytest.mark.processes
def test_meters_and_the_loader_work_in_a_users_own_process_group():
    Path("mine.py").write_text(
        "import os, dtrain, torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "meter = dtrain.AverageMeter()\n"
        "for _, labels in dtrain.Loader('shapes', 100, train=False, max_samples=101, balance_subset=True):\n"
        "    meter.update(labels.double().mean(), len(labels))\n"
        "meter.all_reduce(); meter.all_reduce()\n"
        "assert meter.count == 101 and 450 <= round(meter.sum) <= 459, (meter.count, meter.sum)\n"
        "assert dtrain.train(dtrain.Config(steps=1, max_samples=8, batch_size=4, device='cpu')).val['count'] == 8\n"
        "from dtrain.distributed.launch import launch\n"
        "del os.environ['LOCAL_RANK']\n"  # as under mp.spawn
        "from dtrain.distributed.flight_record import collectives_launched\n"
        "before = collectives_launched()\n"
        "with launch(dtrain.Config(device='cpu')) as (world, _): assert world.local_rank == dist.get_rank()\n"
        "assert collectives_launched() == before > 0\n"  # were the group NCCL's, each would have gone to GPU 0
        "try: dtrain.train(dtrain.Config(batch_size=3, device='cpu'))\n"
        "except Exception as error: print(error)\n"
        "dist.barrier(); dist.destroy_process_group()\n"
    )
    assert "use at most 1 ranks" in run(2, target=["mine.py"]).stdout


def test_a_rank_finds_its_place_and_its_gpu():
    srun = {"SLURM_PROCID": "5", "SLURM_LOCALID": "1", "SLURM_NODEID": "2"}
    assert place_from(srun | {"SLURM_NTASKS": "8"}) == Place()
    assert place_from(srun | {"SLURM_STEP_NUM_TASKS": "8"}) == Place(5, 8, 1, "2")
    assert place_from(srun | {"RANK": "5", "WORLD_SIZE": "8"}).local_rank == 1
    assert [first_host(names) for names in ("gpu[07-09,12],cpu1", "a,b", "r[1-2]n[3,4]")] == ["gpu07", "a", "r1n3"]
    assert (gpu_index(3, 4, {}), gpu_index(3, 1, {"SLURM_GPUS_PER_TASK": "1"})) == (3, 0)
    with pytest.raises(UserError, match="--nproc_per_node=2"):
        gpu_index(2, 2, {})
    with pytest.raises(UserError, match="sets CUDA_VISIBLE_DEVICES for each rank, leave that out"):
        gpu_index(2, 1, {"CUDA_VISIBLE_DEVICES": "2"})


@pytest.mark.processes
def test_a_short_seeded_chaos_run_ends_bit_identical(monkeypatch, capsys):
    script = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "chaos.py"))
    with ExitStack() as launches:

        def fork_torchrun(command, **_):
            agent, words = command[3 : command.index("dtrain") - 1], command[command.index("dtrain") + 1 :]
            return launches.enter_context(started(3, *words, agent=agent))

        monkeypatch.setattr(psutil, "Popen", fork_torchrun)
        monkeypatch.setattr("sys.argv", ["chaos.py", "--strikes", "3", "--seed", "1"])
        script["main"]()
    assert "bit-identical" in capsys.readouterr().out


@pytest.mark.processes
@pytest.mark.parametrize("victim", ["the agent", "a rank"])
def test_no_rank_waits_for_one_that_was_killed_during_start_up(victim):
    with psutil.Popen(command(2, *tiny_flags()), stderr=subprocess.PIPE, text=True) as agent:
        wait_until(lambda: len(agent.children()) == 2 and all(rank.num_threads() > 2 for rank in agent.children()))
        ranks = agent.children()
        (agent if victim == "the agent" else ranks[1]).kill()
        assert "forcefully exiting" not in agent.communicate(timeout=120)[1]  # which ends when all ranks have
    assert not summary()
