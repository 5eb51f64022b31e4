# VGGSound: 16 frames and an AST filter bank from each 10 s clip.
#
#   raypipe run --config vggsound
#
# The manifest is the dataset's own vggsound.csv (or test.csv), and the root is its 20 tar.gz
# files, all as shipped. Relative paths here start at the folder you run from, and MANIFEST, OUT
# and any flag override this file.
manifest: data/vggsound/vggsound.csv
output: data/vggsound/shards
# Archives beside the list are found without a root, and so are unpacked clips. Otherwise:
# root: "data/vggsound/parts/*.tar.gz"
# root: data/vggsound/video
# The list has the training and the test clips. To take only one split:
# read: {where: {split: train}}

clip:
  sampler: uniform
  frames: 16
  size: 224
  audio: ast

# Raw samples take 2.9 MB each, which is 587 GB for 200,000 clips. For far less:
# frame_format: jpeg
# audio_dtype: float16

# Many of the original uploads are gone, so some rows always fail as `missing`.
max_failed: 0.25
