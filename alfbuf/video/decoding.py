"""Decoding the frames of a batch, each block once."""

import dataclasses
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from numpy.typing import NDArray

from alfbuf.errors import FormatError
from alfbuf.video.ffmpeg import Converter, av
from alfbuf.video.frames import Frame

Images = NDArray[np.uint8]

_DECODERS = {"h264": "h264", "av1": "libdav1d", "hevc": "hevc"}
_PIXELS_FOR_A_THREAD = 2**19  # less work than this is done before a thread has started
_MARGIN = 128  # codecs work on whole tiles, so they may count up to this many more on each side


@dataclasses.dataclass
class _Block:
    """Packets to decode.

    Attributes:
        places: for the index of each packet whose frame is wanted, the outputs that get it.
    """

    codec: str
    packets: tuple[bytes, ...]
    places: dict[int, list[int]] = dataclasses.field(default_factory=dict)


class Decoder:
    """For frames of one size. Any thread may call it, also after a fork."""

    def __init__(self, height: int, width: int) -> None:
        self._height = height
        self._width = width
        self._idle_workers: list[_Worker] = []

    def decode(self, frames: Sequence[Frame | None], images: Images) -> None:
        """Fills `images`, ``[len(frames), height, width, 3]``, with RGB. None gives zeros.

        Raises:
            FormatError: if a packet is damaged.
        """
        for place, frame in enumerate(frames):
            if frame is None:
                images[place] = 0
        blocks = _blocks_of(frames)
        pixels = self._height * self._width * sum(len(block.packets) for block in blocks)
        threads = min(torch.get_num_threads(), len(blocks), pixels // _PIXELS_FOR_A_THREAD)
        waiting = iter(blocks)
        if threads <= 1:
            self._work_off(waiting, images)
            return
        with ThreadPoolExecutor(threads - 1) as pool:
            others = [pool.submit(self._work_off, waiting, images) for _ in range(threads - 1)]
            self._work_off(waiting, images)
        for other in others:
            other.result()

    def _work_off(self, waiting: Iterator[_Block], images: Images) -> None:
        """A worker that raises is not used again, since it may have stopped inside a block."""
        try:
            worker = self._idle_workers.pop()
        except IndexError:
            worker = _Worker(self._height, self._width)
        for block in waiting:
            worker.decode(block, images)
        self._idle_workers.append(worker)


def _blocks_of(frames: Sequence[Frame | None]) -> list[_Block]:
    """A frame joins the block of another whose packets begin with all of its own."""
    wanted = [(place, frame) for place, frame in enumerate(frames) if frame is not None]
    wanted.sort(key=lambda pair: -len(pair[1].packets))
    by_key_frame: dict[tuple[str, int, bytes], list[_Block]] = {}
    for place, frame in wanted:
        # Its size and its end tell most key frames apart, at far less cost than all of it.
        key_frame = frame.packets[0]
        alike = by_key_frame.setdefault((frame.codec, len(key_frame), key_frame[-16:]), [])
        count = len(frame.packets)
        block = next((each for each in alike if each.packets[:count] == frame.packets), None)
        if block is None:
            block = _Block(frame.codec, frame.packets)
            alike.append(block)
        block.places.setdefault(frame.own_packet, []).append(place)
    return [block for alike in by_key_frame.values() for block in alike]


class _Worker:
    """FFmpeg's decoders for one thread. They start no threads of their own."""

    def __init__(self, height: int, width: int) -> None:
        self._size = (height, width)
        self._converter = Converter()
        self._contexts: dict[str, av.VideoCodecContext] = {}

    def decode(self, block: _Block, images: Images) -> None:
        missing = dict(block.places)
        try:
            for frame in self._frames_of(block):
                if frame.is_corrupt or (frame.height, frame.width) != self._size:
                    raise _damaged(block, "it does not give a whole frame of the field's size")
                if frame.pts in missing:
                    pixels = self._converter.convert(frame, "rgb24").to_ndarray()
                    for place in missing.pop(frame.pts):
                        images[place] = pixels
        except av.FFmpegError as error:
            raise _damaged(block, str(error.strerror)) from None
        if missing:
            raise _damaged(block, "it gives no frame")

    def _frames_of(self, block: _Block) -> Iterator[av.VideoFrame]:
        """A frame's `pts` is the index of its packet. Nothing of an earlier block has a part."""
        context = self._context_for(block.codec)
        for index, data in enumerate(block.packets):
            packet = av.Packet(len(data))  # FFmpeg's own memory has the padding that it reads into
            packet.update(data)
            packet.pts = index
            yield from context.decode(packet)
        yield from context.decode(None)
        context.flush_buffers()

    def _context_for(self, codec: str) -> av.VideoCodecContext:
        if codec not in self._contexts:
            context = av.CodecContext.create(_DECODERS[codec], "r")
            assert isinstance(context, av.VideoCodecContext)
            context.thread_count = 1
            height, width = self._size
            context.options = {
                "err_detect": "explode",  # or it would paint over damage
                "max_pixels": str((height + _MARGIN) * (width + _MARGIN)),
            }
            self._contexts[codec] = context
        return self._contexts[codec]


def _damaged(block: _Block, reason: str) -> FormatError:
    return FormatError(f"a stored {block.codec} packet is damaged: {reason}")
