"""The cores that a GPU needs for each recipe, from the loaders' CPU times and the GPU speed that `submit` guesses."""

import statistics

import timm
import torch
import torchvision
from measuring import markdown

import dtrain
from dtrain.cluster.cores import cores_needed, gpu_speed

# Each recipe for photos, its image size, and the contest that has its pipeline or the one most like it.
RECIPES = {
    "resnet18": (224, "crop and flip"),
    "resnet50": (224, "crop and flip"),
    "resnet50-fast": (192, "crop and flip"),
    "resnet50-v2": (176, "resnet50-v2"),
    "resnet50-a3": (160, "resnet50-a3"),
    "deit-small": (224, "deit-small"),
    "finetune": (224, "resnet50-v2"),
}
WAYS = ("files", "seekable shards")


def speed_of_gpu(recipe, size):
    """With the recipe's whole batch on one GPU."""
    config = dtrain.Config(recipe=recipe)
    build = timm.create_model if config.model.startswith("timm/") else torchvision.models.get_model
    with torch.device("meta"):
        return gpu_speed(build(config.model.removeprefix("timm/")), (3, size, size), config.batch_size)


def table(results):
    """`results` are those of `loaders.measure` on one core, by contest."""
    rows = []
    for recipe, (size, contest) in RECIPES.items():
        if contest in results:
            speed = speed_of_gpu(recipe, size)
            cores = [cores_needed(speed, 1 / statistics.median(results[contest]["ours"][way])) for way in WAYS]
            rows.append([f"`{recipe}`", f"{round(speed, -2):,.0f}", *map(str, cores)])
    return markdown(["Recipe", "The GPU's images a second", *(f"Cores from {way}" for way in WAYS)], rows, 1)
