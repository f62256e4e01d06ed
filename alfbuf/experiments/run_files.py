"""The names in a run folder. docs/experiments.md says what each file holds."""

RUN_INFO = "run.json"  # A folder that has this file is a run folder.
CONFIG = "config.gin"
OPERATIVE_CONFIG = "operative_config.gin"
METRICS = "metrics.csv"
TRAINING_LOG = "training.jsonl"
CHECKPOINT = "checkpoint.pt"
BEST = "best.pt"
SUMMARY = "summary.json"
SHARDS = "shards"
EVENTS = "tensorboard"
LOCK = ".lock"
