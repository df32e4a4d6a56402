"""Settings as plain data. `Config` is the flat public face, and each part of dtrain takes its own section."""

from dtrain.config.config import SECTIONS, Config, ResolvedConfig, ResolvedImageConfig
from dtrain.config.sections import (
    BatchConfig,
    DataConfig,
    ImageConfig,
    ModelConfig,
    OptimConfig,
    RunConfig,
    SpeedConfig,
)

__all__ = [
    "SECTIONS",
    "BatchConfig",
    "Config",
    "DataConfig",
    "ImageConfig",
    "ModelConfig",
    "OptimConfig",
    "ResolvedConfig",
    "ResolvedImageConfig",
    "RunConfig",
    "SpeedConfig",
]
