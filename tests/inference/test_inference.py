import csv
import json
import shutil
import subprocess
from pathlib import Path

import huggingface_hub
import onnxruntime
import pytest
import safetensors
import torch
from PIL import Image
from support.hub_data import write_from_folder
from support.images import write_folder
from support.runs import NETS, events, run, saved, summary, train

import dtrain
from dtrain.cli import main
from dtrain.errors import UserError
from dtrain.models.resnet9 import ResNet9

CLASSES = ["=cmd()", "bee, big", "\u732b"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("trained")
    write_folder(root / "d/train", 16, CLASSES)
    write_folder(root / "d/val", 7, CLASSES, seed=1)
    settings = {"model": "resnet9", "model_args": ["width=4"], "image_size": 24, "eval_image_size": 32, "ema": 0.9}
    settings["eval_flip"] = True
    return train(data=root / "d", out=root / "run", cache_dir=root / "cache", batch_size=12, **settings).out


def by_hand(folder):
    model, transform, classes = dtrain.load_model(folder)
    paths = sorted((folder.parent / "d/val").glob("*/*"))
    with torch.no_grad():
        images = torch.stack([transform(Image.open(path)) for path in paths])
        return paths, images, model(images).softmax(1), torch.tensor([classes.index(p.parent.name) for p in paths])


def rows_of(path):
    with open(path, newline="") as file:
        return list(csv.reader(file))[1:]


def test_eval_gives_the_runs_own_figures_and_shows_its_mistakes(trained, capsys):
    main.run(["eval", str(trained), "--json"])
    result, (paths, _, chances, labels) = json.loads(capsys.readouterr().out), by_hand(trained)
    scores = {key: value for key, value in result.items() if not key.endswith(("_low", "_high"))}
    assert scores | {"step": saved(trained, "best.pt")["step"]} == pytest.approx(summary(trained)["best"], abs=1e-5)
    assert result["loss"] == pytest.approx(-chances[range(21), labels].log().mean().item(), abs=1e-5)
    right, shown = chances.argmax(1) == labels, ["'=cmd()", *CLASSES[1:]]
    folder = trained / "eval/val"
    assert [row[:3] for row in rows_of(folder / "per_class.csv")] == [
        [name, "7", str(int(right[labels == n].sum()))] for n, name in enumerate(shown)
    ]
    assert sum(int(count) for true, guess, count in rows_of(folder / "confusion.csv") if true == guess) == right.sum()
    assert rows_of(folder / "mistakes.csv")[0][0].endswith(paths[(chances.amax(1) * ~right).argmax()].name)
    assert set(events(folder).Tags()["tensors"]) == {
        f"eval/{name}" for name in ("per_class", "confusion", "mistakes", "roc", "precision_recall")
    }
    main.run(["eval", str(trained), "--json", "--no-ema", "--out", "raw"])
    assert json.loads(capsys.readouterr().out)["loss"] != result["loss"]


def test_eval_on_other_data_follows_the_runs_classes(trained, capsys):
    shutil.copytree(trained.parent / "d/val" / CLASSES[2], Path("few", CLASSES[2]))
    main.run(["eval", str(trained), "--json", "--data", "few"])
    assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(
        -by_hand(trained)[2][14:, 2].log().mean().item(), abs=1e-5
    )
    Path("few", CLASSES[2]).rename("few/dog")
    with pytest.raises(UserError, match="not in the run's classes: 'dog'"):
        main.run(["eval", str(trained), "--data", "few"])


@pytest.mark.processes
def test_predictions_come_in_order_and_once_each_on_any_ranks(trained):
    paths, _, chances, _ = by_hand(trained)
    Path("new").mkdir()
    for number, path in enumerate(paths[:8]):
        shutil.copy(path, f"new/{number}.jpg")
    run(3, "predict", trained, "--data", "new", "--out", "p.csv", "--topk", "2")
    rows = rows_of("p.csv")
    assert [row[0] for row in rows] == [f"{number}.jpg" for number in range(8)]
    assert [row[1].lstrip("'") for row in rows] == [CLASSES[n] for n in chances[:8].argmax(1)]
    torch.testing.assert_close(
        torch.tensor([[float(row[2]), float(row[4])] for row in rows]), chances[:8].topk(2).values, atol=1e-4, rtol=0
    )
    subprocess.run(["tar", "--sort=name", "-cf", "new.tar", "-C", "new", "."], check=True)
    main.run(["predict", str(trained), "--data", "new.tar", "--out", "p.jsonl"])
    lines = list(map(json.loads, Path("p.jsonl").read_text().splitlines()))
    assert [(line["key"], line["classes"][0]) for line in lines] == [(row[0][:-4], row[1].lstrip("'")) for row in rows]


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["safetensors", "pt2", "onnx"])
def test_an_export_gives_the_runs_own_top1_and_carries_its_preprocessing(trained, suffix):
    main.run(["export", str(trained), "--out", path := f"m.{suffix}"])
    _, images, chances, labels = by_hand(trained)
    if suffix == "onnx":
        session = onnxruntime.InferenceSession(path)
        logits, about = (
            torch.from_numpy(session.run(None, {"images": images.numpy()})[0]),
            session.get_modelmeta().custom_metadata_map["dtrain"],
        )
    elif suffix == "pt2":
        logits = torch.export.load(path, extra_files=(extra := {"dtrain.json": ""})).module()(images)
        about = extra["dtrain.json"]
    else:
        model = dtrain.load_model(trained, ema=False).model
        model.load_state_dict(safetensors.torch.load_file(path))
        logits, about = model(images), safetensors.safe_open(path, "pt").metadata()["dtrain"]
    assert float(dtrain.accuracy(logits, labels)[0]) == pytest.approx(summary(trained)["best"]["top1"])
    torch.testing.assert_close(logits.softmax(1), chances)
    assert [json.loads(about)[name] for name in ("classes", "input_shape", "eval_flip")] == [CLASSES, [3, 32, 32], True]


def test_eval_flip_averages_in_evaluation_only_and_can_be_turned_off(trained, capsys):
    _, images, chances, labels = by_hand(trained)
    bare = ResNet9(3, width=4).eval()
    bare.load_state_dict(saved(trained, "best.pt")["ema"])
    logits, mirrored = bare(images), bare(images.flip(3))
    assert not torch.allclose(logits, mirrored, atol=1e-3)
    torch.testing.assert_close(chances, ((logits + mirrored) / 2).softmax(1))
    main.run(["eval", str(trained), "--json", "--no-eval-flip", "--out", "plain"])
    loss = torch.nn.functional.cross_entropy(logits, labels).item()
    assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(loss, abs=1e-5)
    for _ in range(2):  # the same object again is not averaged twice
        dtrain.load_model(trained, model=bare)
    torch.testing.assert_close(bare(images), (logits + mirrored) / 2)
    torch.testing.assert_close(bare.train()(images), bare.forward(images))


def test_a_regression_run_evaluates_and_predicts(tmp_path, capsys):
    write_folder(tmp_path / "d", 8, ["x"])
    Path("m.csv").write_text(
        "path,age,split\n" + "".join(f"d/x/00{n}.jpg,{n}.5,{'val' if n > 5 else 'train'}\n" for n in range(8))
    )
    best = train(data="m.csv", batch_size=6, image_size=16).best
    capsys.readouterr()
    main.run(["eval", "run", "--json"])
    assert json.loads(capsys.readouterr().out)["mae"] == pytest.approx(best["mae"], abs=1e-5)
    main.run(["predict", "run", "--data", "d", "--out", "p.csv"])
    assert sum(abs(float(value) - n - 6.5) for n, (_, value) in enumerate(rows_of("p.csv")[6:])) / 2 == pytest.approx(
        best["mae"], abs=1e-3
    )


@pytest.fixture
def reference(shared, need):
    try:
        huggingface_hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    except OSError:
        need(False, "needs timm/resnet18.a1_in1k from the Hugging Face hub")
    return [
        "eval",
        "--model",
        "timm/resnet18.a1_in1k",
        "--pretrained",
        "--precision",
        "fp32",
        "--json",
        "--device",
        "cpu",
    ]


@pytest.mark.processes
def test_the_reference_evaluation_on_folders_shards_and_parquet(shared, reference):
    folder = [str(shared / "photos"), "--classes", str(shared / "imagenet-classes.txt")]
    main.run(["pack", *folder[:1], "packed", *folder[1:], "--shard-samples", "60"])
    forms = [folder, ["packed"]]
    for layout in ("old", "new"):
        write_from_folder(shared / "photos", Path(layout), "validation", [140, 3, 107], layout)
        forms.append([layout, *folder[1:]])
    lines = [json.dumps([*reference, "--data", *data]) for data in forms]
    printed = run(3, *lines, target=[NETS.with_name("many_runs.py")], imports=["timm", "pyarrow.parquet"]).stdout
    results = list(map(json.loads, printed.splitlines()))
    expected = {"count": 250, "top1": 80.0, "top5": 92.8, "loss": pytest.approx(0.7855, abs=1e-4)}
    assert [{key: result[key] for key in expected} for result in results] == [expected] * 4


@pytest.mark.slow
def test_a_pretrained_head_on_another_class_list_is_refused(shared, reference):
    with pytest.raises(UserError, match=r"its own 1000 classes.*--classes FILE"):
        main.run([*reference, "--data", str(shared / "photos")])


@pytest.mark.parametrize(
    ("name", "stored", "message"),
    [
        ("data", "pipe:touch sprung", "runs no command"),
        ("val_data", "a.tar::pipe:touch sprung", "runs no command"),
        ("test_data", "a.tar,pipe:touch sprung", "runs no command"),
        ("data", "{pipe:touch sprung; a.tar,a.tar}", "runs no command"),
        ("val_data", "*.tar", "holds no samples"),
    ],
)
def test_a_command_stored_in_a_checkpoint_is_not_run(trained, name, stored, message):
    state = saved(trained)
    state["config"][name] = stored
    torch.save(state, "foreign.pt")
    for file in ("a.tar", "pipe:touch sprung; b.tar"):
        Path(file).write_bytes(bytes(1024))
    with pytest.raises(UserError, match=message):
        main.run(["eval", "foreign.pt"])
    assert not Path("sprung").exists()


@pytest.mark.parametrize("name", ["model.safetensors", "model.onnx", "model.pt2"])
def test_an_export_in_place_of_a_run_is_not_called_damaged(name):
    Path(name).touch()
    with pytest.raises(UserError, match=r"is an export .* Name the run's folder"):
        main.run(["eval", name])
