# Kinetics-400, 600 or 700: the centre 16 frames at stride 4 of each 10 s clip, as VideoMAE and
# SlowFast see them.
#
#   raypipe run --config kinetics
#
# The manifest is the dataset's own train.csv or val.csv, and the root is its tar.gz parts, all as
# shipped. The list's times are part of each file's name, as in abcdefghijk_000017_000027.mp4, and
# are not offsets into the file.
manifest: data/kinetics/train.csv
output: data/kinetics/shards
# Archives beside the list or one folder down are found without a root, and so are unpacked clips.
# root: "data/kinetics/k400_targz/*/*gz"
# root: data/kinetics/train
read:
  prefer: replacement    # K400's extra archive replaces about 1,400 corrupt clips of the parts

clip:
  sampler: window
  frames: 16
  stride: 4
  position: center
  # windows: 4    # several views for testing, spread from end to end, from one decode
  size: 224
  audio: none

# Shards hold one draw for ever. For new windows and crops in each epoch, stream instead:
# see docs/training.md.
frame_format: jpeg
max_failed: 0.25
