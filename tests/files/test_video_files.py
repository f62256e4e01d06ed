"""A video file appears whole or not at all."""

import numpy as np
import pytest

from alfbuf.errors import ShapeError
from alfbuf.files.video_files import write_video

av = pytest.importorskip("av")


def count_frames(file):
    with file.open("rb") as stream, av.open(stream) as video:
        return sum(1 for _ in video.decode(video=0))


@pytest.mark.parametrize("name", ["a.mp4", "a.webm"])
def test_a_failed_write_leaves_the_old_video_and_no_draft(tmp_path, name):
    file = tmp_path / name
    frame = np.zeros((16, 16, 3), np.uint8)
    write_video(file, [frame] * 3, fps=10)
    with pytest.raises(ShapeError, match="differ in size"):
        write_video(file, [frame, frame[:8]], fps=10)
    assert count_frames(file) == 3
    write_video(file, [frame] * 5, fps=10)
    assert count_frames(file) == 5
    assert list(tmp_path.iterdir()) == [file]
