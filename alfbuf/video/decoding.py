"""Decoding the frames of a batch, each block once."""

import dataclasses
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from alfbuf.errors import FormatError
from alfbuf.video.ffmpeg import Converter, av
from alfbuf.video.frames import Frame, Images

_DECODERS = {"h264": "h264", "av1": "libdav1d", "hevc": "hevc"}  # FFmpeg's, for each codec
_PIXELS_FOR_A_THREAD = 2**19  # less work than this is done before a thread has started
_MARGIN_PIXELS = 128  # codecs work on whole tiles, so they may make a side this much longer
_KEY_FRAME_TAIL_BYTES = 16


@dataclasses.dataclass
class _Block:
    """The packets of one block, from its key frame on, and the frames that are wanted of them.

    Attributes:
        outputs: for the index of each packet whose frame is wanted, the indices of the output
            images that get that frame.
    """

    codec: str
    packets: tuple[bytes, ...]
    outputs: dict[int, list[int]] = dataclasses.field(default_factory=dict)


class Decoder:
    """Decodes frames of one size. Any thread may call it, also after a fork."""

    def __init__(self, height: int, width: int) -> None:
        self._height = height
        self._width = width
        self._idle_workers: list[_Worker] = []

    def decode(self, frames: Sequence[Frame | None], images: Images) -> None:
        """Fills `images`, ``[len(frames), height, width, 3]``, with RGB.

        A frame that is None gives an image of zeros.

        Raises:
            FormatError: if a packet is damaged.
        """
        for output, frame in enumerate(frames):
            if frame is None:
                images[output] = 0
        blocks = _group_into_blocks(frames)
        pixels = self._height * self._width * sum(len(block.packets) for block in blocks)
        threads = min(torch.get_num_threads(), len(blocks), pixels // _PIXELS_FOR_A_THREAD)
        waiting = iter(blocks)
        if threads <= 1:
            self._decode_blocks(waiting, images)
            return
        with ThreadPoolExecutor(threads - 1) as pool:
            futures = [
                pool.submit(self._decode_blocks, waiting, images) for _ in range(threads - 1)
            ]
            self._decode_blocks(waiting, images)
        for future in futures:
            future.result()

    def _decode_blocks(self, waiting: Iterator[_Block], images: Images) -> None:
        """Decodes blocks until `waiting`, which all threads share, has none left.

        A worker that raises is not used again, since it may have stopped inside a block.
        """
        try:
            worker = self._idle_workers.pop()
        except IndexError:
            worker = _Worker(self._height, self._width)
        for block in waiting:
            worker.decode(block, images)
        self._idle_workers.append(worker)


def _group_into_blocks(frames: Sequence[Frame | None]) -> list[_Block]:
    """Returns the fewest blocks whose decoding gives all of the frames.

    The frames with the most packets come first. A later one joins a block whose packets begin with
    all of its own.
    """
    wanted = {output: frame for output, frame in enumerate(frames) if frame is not None}
    longest_first = sorted(wanted, key=lambda output: -len(wanted[output].packets))
    by_key_frame: dict[tuple[str, int, bytes], list[_Block]] = {}
    for output in longest_first:
        frame = wanted[output]
        # Its size and its end tell most key frames apart, at far less cost than hashing all of it.
        key_frame = frame.packets[0]
        fingerprint = (frame.codec, len(key_frame), key_frame[-_KEY_FRAME_TAIL_BYTES:])
        alike = by_key_frame.setdefault(fingerprint, [])
        count = len(frame.packets)
        block = next((each for each in alike if each.packets[:count] == frame.packets), None)
        if block is None:
            block = _Block(frame.codec, frame.packets)
            alike.append(block)
        block.outputs.setdefault(frame.own_packet, []).append(output)
    return [block for alike in by_key_frame.values() for block in alike]


class _Worker:
    """FFmpeg's decoders for one thread. They start no threads of their own."""

    def __init__(self, height: int, width: int) -> None:
        self._size = (height, width)
        self._converter = Converter()
        self._contexts: dict[str, av.VideoCodecContext] = {}

    def decode(self, block: _Block, images: Images) -> None:
        """Decodes a block, and copies each frame that is wanted into its images."""
        missing = dict(block.outputs)
        try:
            for frame in self._frames_of(block):
                if frame.is_corrupt or (frame.height, frame.width) != self._size:
                    raise _damage_error(block, "it does not give a whole frame of the field's size")
                if frame.pts in missing:
                    pixels = self._converter.convert(frame, "rgb24").to_ndarray()
                    for output in missing.pop(frame.pts):
                        images[output] = pixels
        except av.FFmpegError as error:
            raise _damage_error(block, str(error.strerror)) from None
        if missing:
            raise _damage_error(block, "it gives no frame")

    def _frames_of(self, block: _Block) -> Iterator[av.VideoFrame]:
        """Yields the frames of a block. The `pts` of each is the index of its packet.

        The decoder is flushed at the end, so no frame depends on an earlier block.
        """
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
                "err_detect": "explode",  # or FFmpeg would conceal damage
                "max_pixels": str((height + _MARGIN_PIXELS) * (width + _MARGIN_PIXELS)),
            }
            self._contexts[codec] = context
        return self._contexts[codec]


def _damage_error(block: _Block, reason: str) -> FormatError:
    return FormatError(f"a stored {block.codec} packet is damaged: {reason}")
