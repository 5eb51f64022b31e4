"""Ordinary pictures as HDR video, by the formulas of ITU-R BT.2100, and grey video of any depth."""

import struct

import av
import numpy as np

WHITE_NITS = 203
_TRANSFER_CODES = {"bt709": 1, "bt2020": 14, "pq": 16, "hlg": 18}
# From ITU-R BT.2087.
_BT709_TO_BT2020 = np.array(
    [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]
)
_BT2020_LUMA = np.array([0.2627, 0.6780, 0.0593])
_BT709_LUMA = np.array([0.2126, 0.7152, 0.0722])
_X265 = "pools=none:frame-threads=1:log-level=error:keyint=25"  # Phones have a key frame a second.


def nits_of(rgb):
    """Return the light of uint8 (..., 3) on a BT.1886 display with HDR's reference white."""
    return WHITE_NITS * (rgb / 255) ** 2.4


def _signal_of(nits, transfer):
    if transfer != "bt709":
        nits = nits @ _BT709_TO_BT2020.T
    if transfer == "pq":
        power = (nits / 10_000) ** 0.1593017578125
        return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    if transfer == "hlg":
        luminance = np.maximum(nits @ _BT2020_LUMA / 1000, 1e-12)[..., None]
        scene = nits / 1000 * luminance ** ((1 - 1.2) / 1.2)
        upper = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-12)) + 0.55991073
        return np.where(scene <= 1 / 12, np.sqrt(3 * scene), upper)
    return (nits / WHITE_NITS) ** (1 / 2.4)


def _frame_of(nits, transfer):
    signal = _signal_of(nits, transfer)
    weights = _BT709_LUMA if transfer == "bt709" else _BT2020_LUMA
    luma = signal @ weights
    planes = [4 * (16 + 219 * luma)]
    for channel in (2, 0):
        chroma = (signal[..., channel] - luma) / (2 - 2 * weights[channel])
        halved = chroma.reshape(len(chroma) // 2, 2, -1, 2).mean(axis=(1, 3))
        planes.append(4 * (128 + 224 * halved))
    return _frame_from_planes(planes, "yuv420p10le")


def _frame_from_planes(planes, pixel_format):
    height, width = planes[0].shape
    frame = av.VideoFrame(width, height, pixel_format)
    dtype = ">u2" if pixel_format.endswith("be") else "<u2"
    for plane, values in zip(frame.planes, planes, strict=True):
        padded = np.zeros((plane.height, plane.line_size // 2), dtype)
        padded[:, : plane.width] = np.rint(values)
        plane.update(padded.tobytes())
    return frame


def write_hdr(path, pictures, transfer, crf=12, is_broadcast=False):
    """Write pictures of nits, (H, W, 3) in BT.709's primaries, as 10-bit video at 25 fps.

    `transfer` is "hlg" or "pq", "bt2020" for ordinary tones in wide colours, or "bt709".
    A broadcast's headers say "bt2020", and only an SEI message has the real transfer function.
    """
    options = {"crf": str(crf), "preset": "ultrafast", "x265-params": _X265}
    if is_broadcast:
        options["x265-params"] += f":atc-sei={_TRANSFER_CODES[transfer]}"
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx265", 25, options)
        context = stream.codec_context
        context.pix_fmt = "yuv420p10le"
        context.color_range = 1
        context.color_trc = _TRANSFER_CODES["bt2020" if is_broadcast else transfer]
        context.colorspace = context.color_primaries = 1 if transfer == "bt709" else 9
        for number, nits in enumerate(pictures):
            if number == 0:
                context.height, context.width = nits.shape[:2]
            container.mux(stream.encode(_frame_of(nits, transfer)))
        container.mux(stream.encode(None))
    return path


def with_dolby_vision(path, out, profile, compatibility):
    """Copy an HEVC MP4 whose index is at its end, with Dolby's configuration box added."""
    # The version; 7 bits of profile, 6 of level and 3 flags; 4 bits for the base layer's kind.
    record = struct.pack(">BBHB", 1, 0, profile << 9 | 1 << 3 | 0b101, compatibility << 4)
    box = struct.pack(">I4s24s", 32, b"dvcC" if profile <= 7 else b"dvvC", record)
    data = bytearray(path.read_bytes())
    at = data.rindex(b"moov")
    for parent in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"hev1"):
        at = data.index(parent, at)
        data[at - 4 : at] = (int.from_bytes(data[at - 4 : at]) + len(box)).to_bytes(4)
    at = data.index(b"hvcC", at) - 4
    out.write_bytes(data[:at] + box + data[at:])
    return out


def write_grey(path, codes, codec, pixel_format):
    """Write uint16 (T, H, W) without loss."""
    options = {"libx265": {"x265-params": f"{_X265}:lossless=1"}, "libx264": {"qp": "0"}}
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, 25, options.get(codec))
        stream.height, stream.width = codes.shape[1:]
        stream.pix_fmt = pixel_format
        for picture in codes:
            container.mux(stream.encode(_frame_from_planes([picture], pixel_format)))
        container.mux(stream.encode(None))
    return path


def waves(frames=3, height=160, width=192):
    """Return smooth, colourful pictures as uint8 (T, H, W, 3)."""
    numbers, rows, columns = np.ogrid[:frames, :height, :width]
    channels = [
        np.sin(columns / (30 + 9 * at) + rows / (50 - 9 * at) + numbers + 2 * at) for at in range(3)
    ]
    return np.rint(125 + 95 * np.stack(channels, axis=-1)).astype(np.uint8)


def random_codes(bits):
    """Return noise as uint16 (3, 48, 66), with the least and the largest code among it."""
    codes = np.random.default_rng(bits).integers(1 << bits, size=(3, 48, 66), dtype=np.uint16)
    codes[:, 0, :2] = 0, (1 << bits) - 1
    return codes
