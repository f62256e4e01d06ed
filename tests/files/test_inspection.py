import av
import numpy as np
import pytest
import torch

from alfbuf import CompressedSpec, DataBuffer, RaggedSpec, ReplayBuffer, TensorSpec, TextSpec, cli
from alfbuf.data import from_arrays
from alfbuf.errors import FormatError
from alfbuf.experiments import run_report
from alfbuf.files.inspection import describe
from alfbuf.replay import Chunk
from tests.buffers.processes.children import holder
from tests.formats.samples import NUMBER, make
from tests.replay.helpers import STEP


@pytest.fixture(params=["file", "folder"])
def report(request, tmp_path):
    """Describes the buffer that ``build(path=)`` makes, with single spaces."""

    def run(build):
        build(path=tmp_path / "folder").save(tmp_path / "file")
        return [" ".join(line.split()) for line in describe(tmp_path / request.param).splitlines()]

    return run


def test_it_reports_the_stored_rows_only(report):
    def build(path):
        buffer = make(ReplayBuffer, range(8), capacity=6, path=path)
        buffer.remove_up_to(1)
        return buffer

    lines = report(build)
    assert lines[0].startswith("ReplayBuffer in ")
    assert lines[1] == "steps: 5 of 1 x 6 (83.3%); from 5 to 5 an env"
    assert lines[3] == "episodes: 2 stored, whole or in part"
    assert "selector: Prioritized(alpha=1.0, beta=0.4, eps=0.0)" in lines
    assert lines[-4:] == [
        "device.a|b float32 (2,) -1.25 -7 to 3.5",
        "terminated bool () 0.2 0 to 1",
        "truncated bool () 0 0 to 0",
        "type int64 () 5 3 to 7",
    ]


def test_odd_values_and_names(report):
    def build(path):
        spec = {"a\x1b[2J": NUMBER, "b": TensorSpec((), "bfloat16"), "c": TensorSpec((0,))}
        buffer = DataBuffer(spec, 4, path=path)
        b = torch.tensor([-1.5, torch.nan, torch.inf])
        buffer.add_batch({"a\x1b[2J": [2**53 + 1, 0, 1], "b": b, "c": torch.zeros(3, 0)})
        return buffer

    assert report(build)[-3:] == [
        r"'a\x1b[2J' int64 () 3.0024e+15 0 to 9007199254740993",
        "b bfloat16 () -1.5 -1.5 to inf, and 1 NaN",
        "c float32 (0,) - no values",
    ]


def test_an_empty_buffer(report):
    lines = report(lambda path: make(ReplayBuffer, path=path))
    assert (lines[3], lines[-1]) == (
        "episodes: 0 stored, whole or in part",
        "type int64 () - no values",
    )


def test_a_folder_in_use_is_read_without_waiting_or_writing(tmp_path):
    buffer = make(ReplayBuffer, [1], path=tmp_path)
    with holder(buffer.frozen()):
        before = (tmp_path / "alfbuf.bin").read_bytes()
        assert f"bytes: {len(before):,}" in describe(tmp_path)
        assert (tmp_path / "alfbuf.bin").read_bytes() == before


@pytest.mark.parametrize("size", [None, 0, 200])
def test_a_damaged_folder(tmp_path, size):
    make(ReplayBuffer, [1], path=tmp_path)
    block = tmp_path / "alfbuf.bin"
    block.unlink() if size is None else block.write_bytes(block.read_bytes()[:size])
    with pytest.raises(FormatError, match="damaged"):
        describe(tmp_path)


def demonstrations(path=None):
    """Episodes of 2, 3 and 4 steps with final rows, the second dropped, and an open one."""
    image = CompressedSpec(TensorSpec((3, 16, 16), "uint8"))
    spec = STEP | {"observation": {"a/$b$": image}, "task": TextSpec(), "cloud": RaggedSpec()}
    buffer = ReplayBuffer(spec, 2, 16, episodes="next_step", path=path, max_bytes=10_000)
    for env, steps in [(0, 2), (0, 3), (1, 4), (1, 1)]:
        for t in range(steps + (steps > 1)):
            step = {"observation": {"a/$b$": np.full(image.shape, 50 * t)}, "task": "go" * steps}
            step |= {"cloud": [t] * steps, "reward": steps if t < steps else np.nan}
            flags = {"terminated": (t, steps) == (1, 2), "truncated": t == steps - 1 > 1}
            buffer.add(step | flags, env)
    buffer.drop_episodes(0, 4)
    return buffer


def test_it_leaves_out_dropped_episodes_and_what_final_rows_lack(report):
    lines = report(demonstrations)
    assert lines[3:7] == [
        "episodes: 3 stored, whole or in part",
        "dropped steps: 4",
        "lengths of the 2 complete ones (1 terminated): 2 to 4; mean 3",
        "returns: 4 to 16; mean 10",
    ]
    assert lines[-6:-2] == [
        "cloud float32 (n,) 1.2381 0 to 3",
        "observation.a/$b$ uint8 as lz4 (3, 16, 16) 72.2222 0 to 200",
        "reward float32 () 3 1 to 4",
        "task text () - 3 distinct: 'gogogogo' (4), 'gogo' (2), 'go' (1)",
    ]


def test_it_draws_the_whole_and_films_one_episode(tmp_path, capsys):
    demonstrations().save(tmp_path / "saved")
    command = ["inspect", str(tmp_path / "saved"), f"--output={tmp_path}"]
    assert cli.main([*command, "--plot", "--episode=1"]) == 0
    video = "saved-episode1-1-observation.a__b_.mp4"
    pictures = {"saved-overview.png", "saved-episode1.png"}
    assert {file.name for file in tmp_path.iterdir()} == {"saved", video, *pictures}
    with av.open(tmp_path / video) as stream:
        shades = [frame.to_ndarray(format="rgb24").mean() for frame in stream.decode()]
    assert shades == pytest.approx([0, 50, 100, 150, 200], abs=4)
    assert cli.main([*command, "--episode=3"]) == 1
    assert "there is no episode 3: 3 are stored" in capsys.readouterr().err


@pytest.mark.parametrize(("black", "white"), [(0, 1), (0, 255), (-1, 1)])
def test_it_films_images_of_floats(tmp_path, black, white):
    frames = np.linspace(black, white, 3)[:, None, None, None] * np.ones((16, 16, 3))
    from_arrays({"observation": frames}, episodes="no_final", episode_ends=[3]).save(tmp_path / "f")
    assert cli.main(["inspect", str(tmp_path / "f"), f"--output={tmp_path}", "--episode=0"]) == 0
    with av.open(tmp_path / "f-episode0-0-observation.mp4") as stream:
        shades = [frame.to_ndarray(format="rgb24").mean() for frame in stream.decode()]
    assert shades == pytest.approx([0, 128, 255], abs=4)


def test_it_films_images_that_get_no_panel(tmp_path):
    fields = {f"number{index:02}": np.zeros(3) for index in range(36)}
    fields["observation"] = np.zeros((3, 16, 16), np.uint8)
    from_arrays(fields, episodes="no_final", episode_ends=[3]).save(tmp_path / "f")
    assert cli.main(["inspect", str(tmp_path / "f"), f"--output={tmp_path}", "--episode=0"]) == 0
    assert (tmp_path / "f-episode0-36-observation.mp4").exists()


def test_it_shows_the_lists_among_a_parts_arguments(tmp_path, capsys):
    chunk = Chunk("reward", [0, 2])
    ReplayBuffer(STEP, 1, 8, episodes="no_final", transforms=[chunk]).save(tmp_path / "f")
    assert cli.main(["inspect", str(tmp_path / "f")]) == 0
    assert "[Chunk(field='reward', offsets=[0, 2]" in capsys.readouterr().out


def growing(path=None):
    buffer = ReplayBuffer(STEP, 2, None, episodes="no_final", path=path)
    counts = np.arange(6000)
    rows = {"observation": counts, "reward": np.ones(6000)}
    buffer.add_episode(rows | {"terminated": counts == 5999, "truncated": counts < 0}, 1)
    buffer.metadata["fps"] = 30
    return buffer


def test_a_buffer_that_grows_is_never_some_part_full(report):
    lines = report(growing)
    assert lines[1] == "steps: 6,000 of 2 x any number (it grows); from 0 to 6,000 an env"
    assert "returns: 6000 to 6000; mean 6000" in lines
    assert lines[-4].endswith(" 2999.5 0 to 5999")


def test_a_checkpoint_with_a_buffer_that_grows(tmp_path):
    state = growing().state_dict(prefix="buffer.")
    state["_extra_state"] = dict.fromkeys(
        ["steps", "updates", "samples", "episodes", "return_sum"], 1
    )
    state["progress._extra_state"] = {"bindings": {}, "rows": [], "seconds": 1}
    torch.save(state, tmp_path / "checkpoint.pt")
    lines = run_report.describe(tmp_path / "checkpoint.pt").splitlines()
    room = state["buffer.data|reward"].shape[1]  # all that a state_dict says of its size
    assert lines[3].startswith(f"steps: 6,000 of 2 x {room:,} (")
    assert {"returns: 6000 to 6000; mean 6000", "  fps: 30"} <= {*lines}


def test_it_shows_metadata_that_cannot_steer_the_terminal(report):
    def build(path):
        buffer = make(ReplayBuffer, path=path)
        buffer.metadata = {"fps": 30, "names": {"arm": ["é", "b"]}, "\x1b": "\x9b\n\udc80"}
        buffer.metadata["long"] = "x" * 1000
        return buffer

    lines = report(build)
    assert lines[lines.index("metadata:") + 1 : lines.index("")] == [
        "fps: 30",
        'names.arm: ["é", "b"]',
        r'\x1b: "\x9b\n\udc80"',
        'long: "' + "x" * 293 + "...",
    ]


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        ([], "no values"),
        (
            ["a", "\x1b[2J", "", "é", "\x1b[2J", "é", "é"],
            r"4 distinct: 'é' (3), '\x1b[2J' (2), 'a' (1), ...",
        ),
        (
            ["x" * 999 + end for end in "abb"],
            f"2 distinct: '{'x' * 40}'... (2), '{'x' * 40}'... (1)",
        ),
        (
            [*map(str, range(50_001)), "7"],
            "over 50,000 distinct; of the first: '7' (2), '0' (1), '1' (1), ...",
        ),
    ],
)
def test_it_shows_text_as_text(report, texts, expected):
    def build(path):
        buffer = DataBuffer({"task": TextSpec()}, len(texts) + 1, path=path, max_bytes=10**6)
        if texts:
            buffer.add_batch({"task": texts})
        return buffer

    assert report(build)[-1] == f"task text () - {expected}"
