"""Files that are joined from parts, as `cat` and `ffmpeg -f concat -c copy` join them."""

from dataclasses import dataclass
from fractions import Fraction

import av

from tests.support.media.encode import Audio, Clip, Video, write

FPS = 25


@dataclass(frozen=True)
class Part:
    """A recording with one beep, in the middle of the frame that shows `beep_number`."""

    first_number: int
    frames: int
    beep_frame: int
    clock_frames: int = 0  # what its clock reads at its first frame
    audio_frames: float = 0  # how much later than the video its audio ends
    b_frames: int = 0

    @property
    def beep_number(self):
        return self.first_number + self.beep_frame

    def write(self, folder, extension, **muxer_options):
        start = self.clock_frames / FPS
        video = Video(
            codec="mpeg2video" if extension == "mpg" else "libx264",
            size=(160, 128),
            holds=(1,) * self.frames,
            start=Fraction(self.clock_frames, FPS),
            first_number=self.first_number,
            gop=10,
            b_frames=self.b_frames,
        )
        audio = Audio(
            codec="mp2" if extension == "mpg" else "aac",
            rate=48_000,
            start=start,
            end=start + (self.frames + self.audio_frames) / FPS,
            beep=start + (self.beep_frame + 0.5) / FPS,
        )
        name = f"part_{self.first_number}.{extension}"
        return write(Clip(name, video=video, audio=audio, muxer_options=muxer_options), folder)


def cat(target, files):
    target.write_bytes(b"".join(file.read_bytes() for file in files))
    return target


def concat_trims(target, trims):
    """Join (file, start, end) cuts without encoding them again.

    A cut has to begin at the key frame before its start, so its first packets are due before the
    previous cut has ended. Such a packet is put one tick after the one before it, as ffmpeg does.
    """
    script = target.with_suffix(".ffconcat")
    cuts = (f"file {file.name}\ninpoint {start}\noutpoint {end}\n" for file, start, end in trims)
    script.write_text("ffconcat version 1.0\n" + "".join(cuts))
    with av.open(str(script)) as old, av.open(str(target), "w") as new:
        streams = [new.add_stream_from_template(stream, opaque=True) for stream in old.streams]
        last_dts = {}
        for packet in old.demux():
            if not packet.size:
                continue
            if packet.dts <= last_dts.get(packet.stream_index, packet.dts - 1):
                packet.dts = last_dts[packet.stream_index] + 1
                packet.pts = max(packet.pts, packet.dts)
            last_dts[packet.stream_index] = packet.dts
            packet.stream = streams[packet.stream_index]
            new.mux(packet)
    return target
