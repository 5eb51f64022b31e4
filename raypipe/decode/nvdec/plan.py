"""A plan in the form that NVDEC executes. This needs neither torch nor a driver."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Self

import av
from av.bitstream import BitStreamFilterContext

from raypipe import limits
from raypipe.decode.demux.bitstream import CLOSED
from raypipe.decode.demux.packets import new_packet
from raypipe.decode.demux.video_track import VideoTrack
from raypipe.decode.geometry import Framing, Shape
from raypipe.decode.nvdec.driver import RefusedError, SurfaceFormat
from raypipe.decode.nvdec.support import CapabilityTable, surface_format
from raypipe.decode.plan import DecodePlan, OutputArray, Run, Target, plan_runs
from raypipe.decode.tone_mapping import ToneMapping
from raypipe.errors import raise_if_out_of_memory


class PictureFormat(NamedTuple):
    """What has to be known of a video to turn its decoded YUV into RGB."""

    stored: Shape
    matrix: int
    full_range: bool
    has_left_sited_chroma: bool
    tone_mapping: ToneMapping | None


class CodedRun(NamedTuple):
    """The packets to feed to a flushed decoder, in decode order. Each holds one frame."""

    ranks: Sequence[int]
    packets: Iterable[bytes]


class NvdecPlan(NamedTuple):
    """All that NVDEC needs to fill a plan's outputs. Frames are named by their ranks.

    At first it reads its packets from the open file, so that an hour of video is never in memory
    at once. The result of `detached` holds them, and can be sent to another process.
    """

    name: str
    surface: SurfaceFormat
    picture: PictureFormat
    runs: Sequence[CodedRun]
    longer_runs: Sequence[CodedRun]
    """What to try if `runs` fail. It is empty if there is nothing better than to repeat them."""
    targets: dict[int, list[Target]]
    outputs: Sequence[OutputArray]
    scaled_shapes: dict[Framing, Shape]
    """For each framing, the size to which a frame is scaled before it is cropped."""

    def detached(self) -> Self:
        """Return a plan that needs no open file, or raise `RefusedError` if it is too large."""
        size_bytes = 0

        def loaded(run: CodedRun) -> CodedRun:
            nonlocal size_bytes
            packets = []
            for packet in run.packets:
                size_bytes += len(packet)
                if size_bytes > limits.MAX_PLAN_BYTES:
                    raise RefusedError("its packets are too large to send to the GPU's process")
                packets.append(packet)
            return CodedRun(run.ranks, packets)

        runs = list(map(loaded, self.runs))
        return self._replace(runs=runs, longer_runs=list(map(loaded, self.longer_runs)))

    def only(self, run: CodedRun) -> Self:
        """Return the part of this plan that one of its runs makes up, for streaming."""
        targets = {rank: self.targets[rank] for rank in run.ranks if rank in self.targets}
        return self._replace(runs=[run], longer_runs=(), targets=targets, outputs=())


class _PacketsInFile:
    """Reads a run's packets each time that it is iterated, as NVDEC's parser takes them."""

    def __init__(self, track: VideoTrack, run: Run) -> None:
        self._track = track
        self._run = run

    def __iter__(self) -> Iterator[bytes]:
        if self._track.codec == "hevc":
            return _with_headers_checked(self._packets())
        return self._packets()

    def _packets(self) -> Iterator[bytes]:
        track = self._track
        convert = track.bitstream.for_hardware
        # A flush makes the parser forget the headers, and key frames need not repeat them.
        headers = convert(track.headers_at(self._run[0]))
        for _, packet in track.packets.fetch(self._run):
            yield headers + convert(bytes(packet))
            headers = b""


def _with_headers_checked(hevc_packets: Iterator[bytes]) -> Iterator[bytes]:
    """Raise `RefusedError` at a slice header that FFmpeg rejects.

    HEVC slices with such a header can still decode, to wrong pixels and with no report.
    """
    # This filter parses every header and passes nothing on, so no packet is written again.
    parser = BitStreamFilterContext("filter_units=discard=all", "hevc")
    for packet in hevc_packets:
        try:
            parser.filter(new_packet(packet))
        except av.FFmpegError as error:
            raise_if_out_of_memory(error)
            raise RefusedError("a packet's headers do not parse") from None
        yield packet


def plan_for_nvdec(plan: DecodePlan, gpu: int, table: CapabilityTable | None = None) -> NvdecPlan:
    """Convert a plan, or raise `RefusedError` with the reason why this GPU cannot execute it.

    With the GPU's `table`, the driver is not asked.
    """
    track = plan.track
    surface = surface_format(track, gpu, table)
    if any(output.motion_block_pixels for output in plan.outputs):
        raise RefusedError("motion vectors come from libavcodec")
    index = track.index
    longer_runs = []
    # A parser may withhold the first frames after an H.264 key frame that is no IDR frame.
    if track.codec == "h264" and not all(index.traits[run[0]] & CLOSED for run in plan.runs):
        longer_runs = plan_runs(index, plan.targets, extra_gops=1)

    def coded(run: Run) -> CodedRun:
        return CodedRun([index.ranks[position] for position in run], _PacketsInFile(track, run))

    stored = track.stored_shape
    picture = PictureFormat(
        stored, track.matrix, track.full_range, track.has_left_sited_chroma, track.tone_mapping
    )
    framings = {framing for output in plan.outputs for framing in output.framings}
    return NvdecPlan(
        name=track.name,
        surface=surface,
        picture=picture,
        runs=list(map(coded, plan.runs)),
        longer_runs=list(map(coded, longer_runs)),
        targets={index.ranks[position]: places for position, places in plan.targets.items()},
        outputs=plan.outputs,
        scaled_shapes={framing: track.scaled_shape(framing, stored) for framing in framings},
    )
