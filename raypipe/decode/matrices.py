"""The YUV matrices that can be converted on a GPU."""

BT2020_MATRIX = 9
# Red and blue luma weights, by the matrix's code in ITU-T H.273. Untagged video (2, and the
# reserved 3) is BT.601 at every size, as in FFmpeg.
LUMA_WEIGHTS = {
    1: (0.2126, 0.0722),
    2: (0.299, 0.114),
    3: (0.299, 0.114),
    4: (0.30, 0.11),
    5: (0.299, 0.114),
    6: (0.299, 0.114),
    7: (0.212, 0.087),
    BT2020_MATRIX: (0.2627, 0.0593),
}
