"""Whether, and how soon, each shipped config reaches its goal.

Run ``python -m benchmarks.learning [PART...] [--seeds 0 1]``. Each run's result replaces the
earlier one in results/learning.json as soon as it ends. The docs' table and curves follow.

`dqn_pong` takes hours, so it is no part: train it yourself, and give its folder as ``--pong``.
"""

import argparse
import json
import os
import platform
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from alfbuf.experiments.config import bindings_of
from alfbuf.experiments.run_files import CHECKPOINT, CONFIG
from alfbuf.experiments.run_folder import RunFolder

RESULTS = Path(__file__).parent / "results" / "learning.json"
CURVES = Path(__file__).parents[1] / "docs" / "images" / "learning.png"
TABLE = Path(__file__).parents[1] / "docs" / "results" / "learning.md"

Run = dict[str, Any]


# No setting was chosen with a run on these.
SEEDS = range(9400, 9403)


class Part(NamedTuple):
    config: str
    goal: float | None
    bindings: tuple[str, ...] = ()
    label: str = ""  # for a run that is not the config's own
    seeds: range = SEEDS


SAC_STEPS = ("train.max_steps=50000", "OffPolicy.capacity=100000")
PPO_STEPS = ("train.max_steps=102400",)
PONG = "dqn_pong"

# A name that starts with sb3 is a run of Stable-Baselines3.
PARTS = {
    "dqn_cartpole": Part("dqn_cartpole", 475),
    "sb3_cartpole": Part("dqn_cartpole", 475, (), "Stable-Baselines3's DQN"),
    "ppo_cartpole": Part("ppo_cartpole", 475),
    "ppo_halfcheetah": Part("ppo_halfcheetah", None, PPO_STEPS),
    "sb3_ppo_halfcheetah": Part("ppo_halfcheetah", None, PPO_STEPS, "Stable-Baselines3's PPO"),
    "sac_halfcheetah": Part("sac_halfcheetah", None, SAC_STEPS, seeds=SEEDS[:2]),
    "sb3_halfcheetah": Part(
        "sac_halfcheetah", None, SAC_STEPS, "Stable-Baselines3's SAC", SEEDS[:2]
    ),
    "sac_pendulum": Part("sac_pendulum", -200),
    "her_fetch_reach": Part("her_fetch_reach", 0.9),
    "her_bitflip": Part("her_bitflip", 0.9),
    "her_bitflip_no_hindsight": Part(
        "her_bitflip", 0.9, ("OffPolicy.transforms=[@NStep()]",), "the same without Hindsight"
    ),
    "dqn_pixels": Part("dqn_pixels", 0.9),
    "dqn_pixels_one_frame": Part(
        "dqn_pixels",
        0.9,
        ("FrameStack.size=1", "train.max_steps=75000"),
        "the same with a stack of 1",
    ),
}
SHOWN = PARTS | {PONG: Part(PONG, None)}


def output_of(*arguments: str) -> Run:
    """What a module prints as JSON, in a process of its own."""
    done = subprocess.run([sys.executable, "-m", *arguments], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return json.loads(done.stdout)


def score_of(run: Run) -> float:
    """The success rate, if the env has one; else the return."""
    return float(run.get("eval_success", run["eval_return"]))


def run_alfbuf(part: Part, seed: int) -> Run:
    with tempfile.TemporaryDirectory() as root:
        flags = [f"--gin_param={each}" for each in (*part.bindings, f"train.seed={seed}")]
        summary = output_of("alfbuf", "train", part.config, f"--root_dir={root}", *flags)
        folder = RunFolder(root)
        return {
            **summary,
            "checkpoint_bytes": (folder / CHECKPOINT).stat().st_size,
            "curve": curve_of(folder),
        }


def curve_of(folder: RunFolder) -> list[list[float]]:
    return [
        [int(row["env_steps"]), row["seconds"], round(score_of(row), 2)]
        for row in folder.read_metrics()
    ]


def read_pong(folder: RunFolder) -> Run:
    """A run that may not have ended. Its score is that of its last evaluation."""
    last = folder.read_metrics()[-1]
    kept = {name: last[name] for name in ("eval_return", "env_steps", "updates", "seconds")}
    return kept | {"curve": as_text(curve_of(folder))}


def run_sb3(part: Part, seed: int) -> Run:
    return output_of("benchmarks.learning_peer", part.config, *part.bindings, f"train.seed={seed}")


def cpu_seconds() -> float:
    """Of the processes that have ended, with all that they started."""
    use = resource.getrusage(resource.RUSAGE_CHILDREN)
    return use.ru_utime + use.ru_stime


def measure(name: str, seed: int, is_shared: bool) -> Run:
    part = PARTS[name]
    before = cpu_seconds()
    began = time.monotonic()
    run = (run_sb3 if name.startswith("sb3") else run_alfbuf)(part, seed)
    at_goal = [at for _, at, mean in run["curve"] if part.goal is not None and mean >= part.goal]
    return {
        "seconds_to_goal": min(at_goal, default=None),
        "cpu_seconds": round(cpu_seconds() - before, 1),
        "wall_seconds": round(time.monotonic() - began, 1),
        "machine_was_shared": is_shared,
        **run,
        "curve": as_text(run["curve"]),
    }


def as_text(curve: list[list[float]]) -> str:
    return " ".join(",".join(map(str, point)) for point in curve)


def points(run: Run) -> list[list[float]]:
    """``[env steps, seconds, return]`` for each evaluation."""
    return [list(map(float, point.split(","))) for point in run["curve"].split()]


def draw(results: dict[str, dict[str, Run]]) -> None:
    configs = list(dict.fromkeys(part.config for part in SHOWN.values()))
    figure = Figure(figsize=(14, 11), layout="constrained")
    for config, axes in zip(configs, figure.subplots(3, 3).flat, strict=True):
        names = [name for name, part in SHOWN.items() if part.config == config]
        for name, color in zip(names, ("tab:blue", "tab:orange"), strict=False):
            for index, run in enumerate(results.get(name, {}).values()):
                steps, _, returns = zip(*points(run), strict=True)
                label = None if index else SHOWN[name].label or "as shipped"
                style = {"color": color, "alpha": 0.7, "lw": 1.2, "markevery": [-1], "ms": 4}
                axes.plot(steps, returns, "o-", label=label, **style)
        if (goal := SHOWN[config].goal) is not None:
            axes.axhline(goal, color="gray", ls=":", label=f"goal: {goal}")
        if config == PONG:
            axes.set_ylim(-22, 22)
        elif axes.lines:
            axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.18), ncols=2, frameon=False)
        measured = "success rate" if config == "her_fetch_reach" else "return"
        axes.set(title=config, xlabel="env steps", ylabel=f"{measured} of the greedy policy")
        axes.set_xlim(left=0)
        axes.xaxis.set_major_locator(MaxNLocator(5))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    CURVES.parent.mkdir(exist_ok=True)
    figure.savefig(CURVES, dpi=90)


def median_and_range(values: list[float]) -> str:
    def text(value: float) -> str:
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"

    if text(min(values)) == text(max(values)):
        return text(values[0])
    return f"{text(statistics.median(values))} ({text(min(values))} to {text(max(values))})"


def table(results: dict[str, dict[str, Run]]) -> str:
    lines = [
        "| Run | Goal | Seeds at the goal | Score | Env steps, thousands | CPU seconds |",
        "|---|---|---|---|---|---|",
    ]
    for name, part in SHOWN.items():
        if not (runs := list(results.get(name, {}).values())):
            continue
        scores = [score_of(run) for run in runs]
        if part.goal is None:
            goal = ["none", f"{len(runs)} run" + "s" * (len(runs) > 1)]
        else:
            goal = [str(part.goal), f"{sum(x >= part.goal for x in scores)} of {len(runs)}"]
        times = [run["cpu_seconds"] for run in runs if "cpu_seconds" in run]
        cells = [
            part.label or f"`{name}`",
            *goal,
            median_and_range(scores),
            median_and_range([run["env_steps"] / 1000 for run in runs]),
            median_and_range(times) if times else "not measured",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"default: all of {', '.join(PARTS)}")
    parser.add_argument("--seeds", nargs="*", type=int, help="give none to only draw and print")
    parser.add_argument("--shared", action="store_true", help="record that other work was running")
    parser.add_argument("--pong", metavar="FOLDER", help=f"take the curve of {PONG} from this run")
    options = parser.parse_args()
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"{sorted(unknown)} are not among {list(PARTS)}")
    setting = {
        "cores": len(os.sched_getaffinity(0)),
        "python": platform.python_version(),
        "torch": torch.__version__,
        "curve": "env steps,seconds,return for each evaluation",
    }
    results = json.loads(RESULTS.read_text(encoding="utf-8"))["parts"] if RESULTS.exists() else {}

    def save() -> None:
        text = json.dumps({**setting, "parts": results}, indent=1)
        RESULTS.write_text(text + "\n", encoding="utf-8")

    if options.pong:
        folder = RunFolder(options.pong)
        seed = bindings_of((folder / CONFIG).read_text(encoding="utf-8"))["train.seed"]
        results[PONG] = {seed: read_pong(folder)}
        save()
    for name in options.parts or PARTS:
        for seed in PARTS[name].seeds if options.seeds is None else options.seeds:
            run = results.setdefault(name, {})[str(seed)] = measure(name, seed, options.shared)
            print(name, seed, {key: run[key] for key in run if key != "curve"}, flush=True)
            save()
    draw(results)
    TABLE.write_text(table(results), encoding="utf-8")
    print(table(results))


if __name__ == "__main__":
    main()
